//! fio's `rdma` engine.

use serde_json::Value;

use super::on_a_fabric;

const BLOCK: u64 = 65536;
const BLOCKS: u64 = 64;

fn fio(verb: &str) {
    on_a_fabric(|fabric| {
        let port = fabric.free_port();
        let job = format!("--name=job --ioengine=rdma --port={port} --bs={BLOCK}");
        let fio = fabric.run("stdbuf").words("-oL fio").words(&job);
        let fio = fio.arg(format!("--size={}", BLOCK * BLOCKS));
        // fio allows no retry when a receive is missing, so the server posts one for every block.
        let mut server = fio.clone().words(&format!("--rw=read --iodepth={BLOCKS}")).spawn();
        server.wait_for_output("waiting for connection");
        let options = format!("--rw=write --hostname=127.0.0.1 --verb={verb} --iodepth=1");
        fio.words(&options).words("--output-format=json --output=client.json").succeed();
        server.succeed().assert_contains("err= 0");

        let report = std::fs::read_to_string(fabric.scratch().join("client.json")).unwrap();
        let report: Value = serde_json::from_str(&report).unwrap();
        let job = &report["jobs"][0];
        assert_eq!(job["error"], 0, "{job:#}");
        assert_eq!(job["write"]["io_bytes"], BLOCK * BLOCKS, "{job:#}");
        fabric.assert_carried(BLOCKS, BLOCK * BLOCKS);
    });
}

#[test]
fn write() {
    fio("write");
}

#[test]
fn read() {
    fio("read");
}

#[test]
fn send() {
    fio("send");
}
