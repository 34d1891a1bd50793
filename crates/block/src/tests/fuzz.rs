//! Stores and servers against each other's damaged messages, and against damaged files.

use std::rc::Rc;

use cordage_fuzz::{Mutator, Rng, fuzz};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::cluster::{Cluster, spawn};
use super::disk::Disk;
use crate::blocks::{BLOCK, Blocks, Span};
use crate::export::Operation;
use crate::image::Kind;
use crate::protocol::{Message, Reply, Request};
use crate::record::{Epoch, Record, Shape, Term};
use crate::store::{Group, Store};

const CATALOGS: [usize; 2] = [4 << 10, 132 << 10];
const SPAN: Span = Span { unit: 1, start: 3, len: 2 };

/// A damaged message that its link would let through.
fn damaged<M: Message>(mutator: &mut Mutator, message: &M) -> M {
    loop {
        if let Some(damaged) = mutator.value(message).with_data(message.data().into()) {
            return damaged;
        }
    }
}

/// What a server might say to make a volume and use it. Its last write is not flushed.
fn session(id: u64) -> Vec<Request> {
    let shape = Shape { size: 512 << 10, stripes: 1, replicas: 1 };
    let (members, term) =
        (shape.place(&["a".into()]).unwrap(), Term { era: 0, number: 1, server: 9 });
    let record =
        Record { id, name: "v".into(), shape, epoch: Epoch::default(), members, cache: None };
    let write = |byte| Request::Write(SPAN, Rc::new(Blocks::of(vec![byte; 2 * BLOCK])));
    vec![
        Request::Create(record.clone()),
        Request::Claim { id, term },
        write(1),
        Request::Record(Record { epoch: Epoch { term, count: 1 }, ..record }),
        Request::Flush(Epoch { term, count: 2 }),
        write(2),
        Request::Sums(SPAN),
        Request::Digests { first: 0, count: 2 },
        Request::Survey,
        Request::Read(SPAN),
    ]
}

/// Returns the last reply.
fn converse(store: &mut Store, tenant: &str, requests: Vec<Request>) -> Reply {
    let mut link = store.open(tenant);
    let (mut requests, mut reply) = (requests.into_iter(), Reply::Done);
    while let Some(group) = Group::gather(|| requests.next()) {
        reply = store.answer_group(&mut link, group).pop().unwrap();
    }
    store.close(&link);
    reply
}

/// A store that has volume 1 of the tenant `owner`.
fn used_disk() -> Disk {
    let disk = Disk::new(Kind::Store, "a", 2 << 20);
    converse(&mut Store::new(disk.open(Kind::Store, "a").unwrap()), "owner", session(1));
    disk
}

/// Writes a checksum, a length and the body.
fn seal(into: &mut [u8], body: &[u8]) {
    let checked = [&(body.len() as u32).to_le_bytes()[..], body].concat();
    into[..8].copy_from_slice(&xxh3_64(&checked).to_le_bytes());
    into[8..][..checked.len()].copy_from_slice(&checked);
}

fn copy(disk: &Disk) -> Disk {
    Disk::of(disk.0.borrow().bytes.clone())
}

#[test]
fn fuzz_no_request_harms_the_store_or_another_tenant() {
    let used = used_disk();
    fuzz(300, |mutator| {
        let (disk, mut requests) = (copy(&used), session(2));
        requests.extend(mutator.one_in(4).then_some(Request::Delete { id: 2 }));
        for _ in 0..mutator.random_range(1..3) {
            let index = mutator.random_range(0..requests.len());
            requests[index] = damaged(mutator, &requests[index]);
        }
        let reply =
            converse(&mut Store::new(disk.open(Kind::Store, "a").unwrap()), "other", requests);
        let image = disk.open(Kind::Store, "a").unwrap();
        assert!(image.read(0, SPAN).into_data() == [2; 2 * BLOCK]);
        !matches!(reply, Reply::Refused(_))
    });
}

#[test]
fn fuzz_a_damaged_file_is_refused_or_can_be_used() {
    let used = used_disk();
    fuzz(500, |mutator| {
        let (disk, is_forged) = (copy(&used), !mutator.one_in(4));
        let mut platter = disk.0.borrow_mut();
        // The header, the catalogs and the stamp, as docs/block-format.md places them, or else an entry.
        let sealed = mutator.pick::<&[usize]>(&[&[20], &CATALOGS, &CATALOGS, &[260 << 10], &[]]);
        if let Some(&at) = sealed.first() {
            let len = u32::from_le_bytes(*platter.bytes[at + 8..].first_chunk().unwrap());
            let mut body = mutator.mutated(&platter.bytes[at + 12..][..len as usize]);
            body.truncate(400);
            for &at in *sealed {
                seal(&mut platter.bytes[at..], &body);
                platter.bytes[at] ^= u8::from(!is_forged);
            }
        } else {
            let block = SPAN.blocks().start as usize;
            let (entry, check) = platter.bytes[(292 << 10) + 64 * block..][..64].split_at_mut(56);
            mutator.overwrite(&mut entry[..32]);
            if is_forged {
                check.copy_from_slice(&xxh3_64_with_seed(entry, 1 + block as u64).to_le_bytes());
            }
        }
        drop(platter);
        let Ok(image) = disk.open(Kind::Store, "a") else { return false };
        let mut store = Store::new(image);
        for (tenant, requests) in [("owner", session(1).split_off(1)), ("other", session(2))] {
            if let Reply::Blocks(blocks) = converse(&mut store, tenant, requests) {
                assert!(blocks.into_data() == [2; 2 * BLOCK], "a new write is read back");
            }
        }
        true
    });
}

#[test]
fn fuzz_no_reply_brings_a_server_down() {
    fuzz(100, |mutator| {
        let mut cluster = Cluster::new(mutator.random(), 2);
        // The volume is made, a store misses writes and catches up, and another server takes over.
        let rarity = *mutator.pick(&[4, 30, 200]);
        let mut server = 0;
        for step in 0..400 {
            match step {
                0 | 250 => server = cluster.start_server(cluster.plan(2, (512 << 10, 1, 2)), None),
                100 => cluster.kill_store(0, false),
                150 => cluster.start_store(0),
                _ => {}
            }
            if let Some(export) = cluster.export(server).filter(|_| step % 10 == 0) {
                export.status();
                let operation = match step % 20 {
                    0 => {
                        Operation::Write { offset: 512 * step, data: vec![1; 5000], durable: true }
                    }
                    _ => Operation::Read { offset: 512 * step, len: 5000 },
                };
                spawn(&export.volume.world.clone(), async move { export.perform(operation).await });
            }
            cluster.step();
            if let Some(reply) = cluster.replies().last() {
                let is_rich = matches!(reply, Reply::Survey(_) | Reply::Claimed(_));
                if mutator.one_in(if is_rich { 4 } else { rarity }) {
                    *reply = damaged(mutator, reply);
                }
            }
        }
        cluster.export(server).is_some()
    });
}

#[test]
fn a_catalog_with_the_last_serial_number_can_be_changed() {
    let disk = Disk::new(Kind::Store, "a", 2 << 20);
    let catalog = postcard::to_stdvec(&(u64::MAX, 0u8)).unwrap();
    CATALOGS.into_iter().for_each(|at| seal(&mut disk.0.borrow_mut().bytes[at..], &catalog));
    converse(&mut Store::new(disk.open(Kind::Store, "a").unwrap()), "owner", session(1));
    assert_eq!(disk.open(Kind::Store, "a").unwrap().replicas().len(), 1);
}

#[test]
fn a_server_refuses_a_volume_that_is_in_its_last_term() {
    let (mut cluster, mut requests) = (Cluster::new(1, 1), session(1));
    requests[1] = Request::Claim { id: 1, term: Term { number: u32::MAX, ..Term::default() } };
    converse(cluster.nodes[0].store.as_mut().unwrap(), "", requests);
    let server = cluster.start_server(cluster.plan(1, (512 << 10, 1, 1)), None);
    let opened = cluster.until("it has given up", |it| it.servers[&server].opened.take());
    assert!(opened.is_err_and(|error| error.to_string().contains("terms have run out")));
}
