//! A registration against a server that says what it is told to.

use std::io::{Read, Write};
use std::net::TcpListener;

use cordage_fuzz::fuzz;
use cordage_policy::Config;

use super::*;

const ENTRY: &str = r#"{"version":1,"lid":7,"address":"192.0.2.7:7470","aliases":["192.0.2.8"]}"#;

/// What etcd says to a host that joins and then watches. `entry` is another host's.
fn script(entry: &str) -> [Value; 8] {
    let pair = |key: &str, value: &str| json!({ "key": encode(key), "value": encode(value) });
    let (header, own) = (json!({ "revision": "5" }), pair("/hosts/own", ""));
    [
        json!({ "header": header }),
        json!({ "header": header, "kvs": [pair("/lids/1", "other")] }),
        json!({ "succeeded": true }),
        json!({ "ID": "77" }),
        json!({}),
        json!({ "result": { "TTL": "15" } }),
        json!({ "header": header, "kvs": [own, pair("/hosts/other", entry)] }),
        json!({ "result": { "events": [{ "kv": pair("/hosts/new", entry) }] } }),
    ]
}

fn response(body: &Value) -> Vec<u8> {
    format!("HTTP/1.0 200 OK\r\nContent-Type: application/json\r\n\r\n{body}\n").into()
}

struct Server {
    etcd: Etcd,
    responses: Arc<Mutex<Vec<Vec<u8>>>>,
}

impl Server {
    fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let config = format!(
            "[cluster]\nname = 'own'\nsecurity = 'plain'\n[host.own]\naddress = '192.0.2.7'\n\
             [cluster.etcd]\nservers = ['http://{}']\n",
            listener.local_addr().unwrap()
        );
        let etcd = Config::parse(&config, |_| None).unwrap().cluster.unwrap().etcd.unwrap();
        let responses = Arc::<Mutex<Vec<Vec<u8>>>>::default();
        let shared = responses.clone();
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let response = shared.lock().unwrap().pop().unwrap_or_default();
                let _ = stream.read(&mut [0; 4096]).and_then(|_| stream.write_all(&response));
            }
        });
        Self { etcd, responses }
    }

    /// The hosts that were last reported, by the time that the responses have run out.
    fn hosts(&self, responses: [Vec<u8>; 8]) -> Vec<Host> {
        *self.responses.lock().unwrap() = responses.into_iter().rev().collect();
        let mut registration = Registration {
            gateway: Gateway::new(&self.etcd).unwrap(),
            prefix: self.etcd.prefix.clone(),
            own: Host { lid: None, ..read_entry("own", ENTRY).unwrap() },
            reserved: Vec::new(),
            standing: Arc::default(),
            trouble: None,
            log: |_| {},
        };
        let mut hosts = Vec::new();
        let watched =
            registration.register().and_then(|()| registration.watch(&mut |now| hosts = now));
        assert!(!format!("{:#}", watched.unwrap_err()).contains(['\n', '\x1b']));
        hosts
    }
}

#[test]
fn fuzz_replies_give_an_error_or_possible_hosts() {
    let server = Server::start();
    fuzz(400, |mutator| {
        let entry = if mutator.one_in(3) { mutator.text(ENTRY) } else { ENTRY.into() };
        let responses =
            script(&entry).map(|body| match mutator.pick(&[0, 1, 2, 3, 3, 3, 3, 3, 3, 3, 3, 3]) {
                0 => mutator.mutated(&response(&body)),
                1 => [&b"HTTP/1.0 200 OK\n\n"[..], &mutator.mutated(body.to_string().as_bytes())]
                    .concat(),
                2 => response(mutator.pick(&[
                    json!([body]),
                    json!(1),
                    json!({ "result": "" }),
                    json!({}),
                ])),
                _ => response(&body),
            });
        let hosts = server.hosts(responses);
        assert!(hosts.iter().all(|host| host.lid > Some(0) && host.lid <= Some(MAX_LID)));
        hosts.len() == 2
    });
}

#[test]
fn a_reply_that_is_no_object_or_has_the_last_revision_does_no_harm() {
    let server = Server::start();
    let with = |index: usize, body| {
        let mut script = script(ENTRY);
        script[index] = body;
        server.hosts(script.each_ref().map(response)).len()
    };
    assert_eq!(with(4, json!({})), 2);
    assert_eq!([json!([]), json!({ "result": 1 })].map(|lease| with(3, lease)), [0, 0]);
    assert_eq!(with(6, json!({ "header": { "revision": u64::MAX.to_string() } })), 0);
}
