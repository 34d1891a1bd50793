//! Giving a new task its predecessors, and finding the cycle that one more would close.

use std::collections::HashMap;

use crate::hand::Hand;
use crate::node::{EDGES, Handle, NodeRef, Role};

/// A node that is still being given edges, and how many it has.
#[derive(Clone, Copy)]
struct Open(NodeRef, u8);

impl Open {
    #[inline]
    fn settle(self, hand: &mut Hand) {
        if self.0.settle(self.1.into()) {
            hand.ready(self.0);
        }
    }
}

/// A task that cannot start until it is [settled](Self::settle).
pub(crate) struct Linking {
    pub(crate) task: Handle,
    edges: u8,
    /// Where its edges go once its own have run out.
    join: Option<Open>,
}

/// There is no room for the edge.
pub(crate) struct NoSlot;

impl Linking {
    #[inline]
    pub(crate) fn new(task: Handle) -> Self {
        Self { task, edges: 0, join: None }
    }

    /// Makes the task wait for `before`. False if that has finished.
    #[inline]
    pub(crate) fn follow(
        &mut self,
        hand: &mut Hand,
        before: Handle,
        cancels: bool,
    ) -> Result<bool, NoSlot> {
        if before.is_finished() {
            return Ok(false);
        }
        if usize::from(*self.last().1) == EDGES - 1 {
            self.add_join(hand)?;
        }
        let (node, edges) = self.last();
        let linked = before.precede(node, *edges, cancels);
        *edges += u8::from(linked);
        Ok(linked)
    }

    #[inline]
    fn last(&mut self) -> (NodeRef, &mut u8) {
        match &mut self.join {
            Some(Open(node, edges)) => (*node, edges),
            None => (self.task.node, &mut self.edges),
        }
    }

    /// Spends the last edge on a join, which takes the further ones.
    #[inline(never)]
    fn add_join(&mut self, hand: &mut Hand) -> Result<(), NoSlot> {
        let join = Handle { node: hand.slot().ok_or(NoSlot)?, serial: hand.serial() };
        join.node.begin(join.serial, Role::Join, None);
        join.node.ledger.set(None);
        let (node, edges) = self.last();
        *edges += u8::from(join.precede(node, *edges, true));
        if let Some(full) = self.join.replace(Open(join.node, 0)) {
            full.settle(hand);
        }
        Ok(())
    }

    /// Lets it start once its predecessors have finished.
    #[inline]
    pub(crate) fn settle(self, hand: &mut Hand) {
        if let Some(join) = self.join {
            join.settle(hand);
        }
        Open(self.task.node, self.edges).settle(hand);
    }
}

/// The names along a path from a held task to `to`, if there is one. Nothing on it can finish meanwhile,
/// since it all waits for the held task.
pub(crate) fn path(held: NodeRef, to: NodeRef) -> Option<Vec<String>> {
    // The usual case, a task that nothing but its open barrier waits for, needs no search.
    let is_last = |node: NodeRef| node.successors().next().is_none();
    if held != to && is_last(held) && held.group.get().is_none_or(is_last) {
        return None;
    }
    let (mut came_from, mut frontier) = (HashMap::from([(held, None)]), vec![held]);
    while let Some(node) = frontier.pop().filter(|_| !came_from.contains_key(&to)) {
        let barrier = node.group.get().filter(|_| node.role.get() != Role::Join);
        for next in node.successors().map(|(next, _)| next).chain(barrier) {
            came_from.entry(next).or_insert_with(|| {
                frontier.push(next);
                Some(node)
            });
        }
    }
    came_from.get(&to)?;
    let name = |node: NodeRef| match (node.role.get(), node.ledger.get()) {
        (Role::Join, None) => None,
        (Role::Join, Some(_)) => Some("a barrier".to_owned()),
        _ => Some(node.name()),
    };
    let mut names: Vec<_> =
        std::iter::successors(Some(to), |node| came_from[node]).filter_map(name).collect();
    names.reverse();
    Some(names)
}
