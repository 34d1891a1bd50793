//! A task that is being described.

use std::marker::PhantomData;
use std::time::{Duration, Instant};

use crate::buffer::Arguments;
use crate::error::{Error, Result};
use crate::generator::Generator;
use crate::hand::Hand;
use crate::kind::Kind;
use crate::limits::{MAX_DEPTH, MAX_NAME};
use crate::linking::Linking;
use crate::node::{NodeRef, Properties, Role};
use crate::system::Task;

/// What a task does. Only the runtime makes these.
#[expect(private_interfaces, reason = "the method is what seals the trait")]
pub trait Body: Send {
    #[doc(hidden)]
    fn run(self, node: NodeRef, hand: &mut Hand) -> Result<(), String>;
}

#[expect(private_interfaces, reason = "as above")]
impl<F: FnOnce(NodeRef, &mut Hand) -> Result<(), String> + Send> Body for F {
    #[inline(always)]
    fn run(self, node: NodeRef, hand: &mut Hand) -> Result<(), String> {
        self(node, hand)
    }
}

/// # Safety
/// The caller has the node, which holds a `B`.
unsafe fn act<B: Body>(node: NodeRef, hand: Option<&mut Hand>) -> Result<(), String> {
    // SAFETY: the caller's promise.
    let body = unsafe { node.take::<B>() };
    hand.map_or(Ok(()), |hand| body.run(node, hand))
}

/// A task that has yet to be [pushed](Self::push).
#[must_use = "a task does nothing until it is pushed"]
pub struct Draft<'a, 's, A, B> {
    generator: &'a mut Generator<'s>,
    role: Role,
    arguments: A,
    body: B,
    kind: Kind,
    properties: Option<Properties>,
    after: &'a [Task<'s>],
}

impl<'a, 's, A: Arguments<'s>, B: Body> Draft<'a, 's, A, B> {
    #[inline]
    pub(crate) fn new(generator: &'a mut Generator<'s>, role: Role, arguments: A, body: B) -> Self {
        let properties = generator.inherited;
        Self { generator, role, arguments, body, kind: Kind::default(), properties, after: &[] }
    }

    #[inline]
    fn with(mut self, change: impl FnOnce(&mut Properties)) -> Self {
        change(self.properties.get_or_insert_default());
        self
    }

    /// What errors, missed deadlines and recordings call it.
    #[inline]
    pub fn name(self, name: &str) -> Self {
        let fits = (0..=name.len().min(MAX_NAME)).rfind(|len| name.is_char_boundary(*len));
        self.with(|it| it.name = name[..fits.unwrap_or(0)].try_into().unwrap_or_default())
    }

    /// Higher runs sooner, where the [policy](crate::Policy) looks at it. The default is 0.
    pub fn priority(self, priority: i32) -> Self {
        self.with(|it| it.priority = priority)
    }

    /// When it should have finished. A late task still runs, and is [counted](crate::Statistics).
    pub fn deadline(self, deadline: Instant) -> Self {
        self.with(|it| it.deadline = Some(deadline))
    }

    /// The longest that it should run. An agent is told, and an overrun is [counted](crate::Statistics).
    pub fn worst_case(self, time: Duration) -> Self {
        self.with(|it| it.worst_case = Some(time))
    }

    /// Which processors run it. The default is the first pool's kind.
    pub fn kind(mut self, kind: Kind) -> Self {
        self.kind = kind;
        self
    }

    /// Its explicit predecessors. It is cancelled unless they all succeed.
    pub fn after(mut self, tasks: &'a [Task<'s>]) -> Self {
        self.after = tasks;
        self
    }

    /// Adds it to the system, and returns without waiting for it. While the pool is full, the calling
    /// thread runs tasks instead; if it holds any, it fails with [`Error::Exhausted`].
    #[inline]
    pub fn push(self) -> Result<Task<'s>> {
        self.add(true, |generator, linking| linking.settle(generator.hand))
    }

    /// The same, but a full pool is [`Error::Exhausted`] at once.
    pub fn try_push(self) -> Result<Task<'s>> {
        self.add(false, |generator, linking| linking.settle(generator.hand))
    }

    /// Adds it but holds it back, so that [`order`](crate::System::order) can make it wait for tasks that are
    /// added later. It is let go by [`release`](crate::System::release), by any wait, or when the generator ends.
    pub fn hold(self) -> Result<Task<'s>> {
        self.add(true, Generator::hold)
    }

    #[inline(always)]
    fn add(
        self,
        may_wait: bool,
        then: impl FnOnce(&mut Generator<'s>, Linking),
    ) -> Result<Task<'s>> {
        let Self { generator, role, arguments, body, kind, properties, after } = self;
        if kind != Kind::default() || role == Role::System {
            check(generator, role, kind)?;
        }
        let linking = generator.add(role, &arguments, after.iter().map(|task| task.0), may_wait)?;
        let (task, node) = (linking.task, linking.task.node);
        // SAFETY: the node is this thread's until it is settled, and is new.
        unsafe { node.store(body) };
        node.action.set(act::<B>);
        node.kind.set(kind.0);
        node.depth.set(generator.depth);
        properties.inspect(|properties| node.set_properties(*properties));
        if let Some(recorder) = &generator.hand.shared.recorder {
            recorder.named(task.serial, node.name(), role == Role::System);
        }
        then(generator, linking);
        Ok(Task(task, PhantomData))
    }
}

fn check(generator: &Generator<'_>, role: Role, kind: Kind) -> Result<()> {
    let processors = generator.hand.shared.kinds.get(usize::from(kind.0));
    let processors = processors.ok_or_else(|| Error::invalid("the kind is another runtime's"))?;
    if role != Role::Call && !processors.is_local {
        let name = &processors.name;
        return Err(Error::invalid(format!(
            "the pools of kind {name:?} are remote, and run only kernels"
        )));
    }
    if role == Role::System && usize::from(generator.depth) >= MAX_DEPTH {
        return Err(Error::invalid(format!("systems nest at most {MAX_DEPTH} deep")));
    }
    Ok(())
}
