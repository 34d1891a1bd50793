//! What several endpoints share: multicast groups and XRC domains.

use std::os::fd::AsFd;

use cordage_fabric::*;

use crate::node::*;

#[test]
fn each_member_of_a_group_gets_each_datagram_once() {
    let net = Net::new();
    let nodes = [net.node(), net.node(), net.node()];
    let gid = Gid([0xff; 16]);
    let pairs = nodes.each_ref().map(|node| {
        let pair = node.pair(Service::Ud);
        pair.listen(5).unwrap();
        pair.join(gid).unwrap();
        (0..100).for_each(|id| pair.post_receive(id, &[node.memory.piece(8192..16384)]).unwrap());
        pair
    });
    pairs[0].leave(gid).unwrap();
    let address = Address {
        global: Some(GlobalRoute { gid, ..GlobalRoute::default() }),
        ..Address::to(0xc000)
    };
    let list = [nodes[0].memory.piece(0..4096)];
    for n in 0..100 {
        let request = SendRequest::new(n.into(), Operation::SendWithImmediate(n), &list);
        let target = Target::Datagram { address, qp: 0xff_ffff, qkey: 5 };
        pairs[0].post_send(&SendRequest { target, ..request }).unwrap();
    }
    for n in 0..100 {
        assert_eq!(nodes[0].next().opcode, Opcode::Send);
        for member in &nodes[1..] {
            let completion = member.next();
            assert_eq!((completion.immediate, completion.len), (n, 4136));
        }
    }
    assert_eq!(net.snapshot().totals.messages_received, 200);
}

#[test]
fn one_xrc_target_serves_the_queues_of_two_endpoints() {
    let net = Net::new();
    let (sender, owners) = (net.node(), [net.node(), net.node()]);
    let file = tempfile::tempfile().unwrap();
    let open = |node: &Node, create, exclusive| {
        node.device.shared_xrc_domain(file.as_fd(), create, exclusive)
    };
    assert!(open(&owners[0], false, false).is_err());
    let domains = [open(&owners[0], true, true).unwrap(), open(&owners[1], false, false).unwrap()];
    assert!(open(&sender, true, true).is_err());
    let queues = [0, 1].map(|n| {
        let xrc = Some((&domains[n], &owners[n].queue));
        let queue = owners[n].domain.shared_receive_queue(64, 1, 0, xrc).unwrap();
        (0..64).for_each(|id| queue.post(id, &[owners[n].memory.piece(0..10_000)]).unwrap());
        queue
    });
    let (initiator, target) = (sender.pair(Service::XrcSend), domains[0].target(0).unwrap());
    initiator.connect(LID, target.number()).unwrap();
    target.connect(LID, initiator.number()).unwrap();
    let opened = domains[1].open_target(target.number()).unwrap();
    assert_eq!(opened.query().unwrap().peer_qp, initiator.number());

    let list = [sender.memory.piece(0..10_000)];
    let send = |n: u32, srq| {
        let request = SendRequest::new(n.into(), Operation::SendWithImmediate(n), &list);
        initiator.post_send(&SendRequest { target: Target::Xrc(srq), ..request }).unwrap();
    };
    let owner_of = |n: u32| usize::from(n % 5 < 2);
    (0..60).for_each(|n| send(n, queues[owner_of(n)].number().unwrap()));
    for n in 0..60 {
        assert_eq!(sender.next().status, Status::Success);
        assert_eq!(owners[owner_of(n)].next().immediate, n);
    }

    // A queue of another domain is not the target's to use, and the failure reaches its owner.
    let private = owners[1].device.xrc_domain().unwrap();
    let foreign =
        owners[1].domain.shared_receive_queue(1, 1, 0, Some((&private, &owners[1].queue))).unwrap();
    send(60, foreign.number().unwrap());
    assert_eq!(sender.next().status, Status::RemoteInvalidRequest);
    until("the target to fail", || (target.query().unwrap().state == State::Error).then_some(()));
}
