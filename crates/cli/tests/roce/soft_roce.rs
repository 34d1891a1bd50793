//! Stock programs between `cordage_roce0` and the kernel's Soft-RoCE, with either as the server.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use cordage_roce::{Envelope, Train};
use cordage_testkit::{Cluster, Command, Fabric, Process, Signal, SoftRoce};

use crate::site::{DEVICE, count, ip, serve, wait_for_listener};

const PATIENCE: Duration = Duration::from_secs(300);
const PORT: u16 = 18515;

/// Runs each file `N.job` that appears. A server's job says when it listens.
const GUEST: &str = r#"
ip link set eth0 mtu 4200
ip address add fd00::1/64 dev eth0 nodad
mkfifo /tmp/never
pause() { read -rt 0.02 <>/tmp/never; }
tcp() { grep -q ':4853 0*:0000 0A' /proc/net/tcp /proc/net/tcp6; }
cm() { [[ $(rdma resource show cm_id) == *LISTEN* ]]; }
client() { "$@" >/tmp/out 2>&1; }
server() {
    "${@:2}" >/tmp/out 2>&1 &
    until $1 || ! kill -0 $!; do pause; done
    echo "job $job listens"
    wait $!
}
for ((job = 0; ; job++)); do
    until [[ -e $job.job ]]; do pause; done
    . ./$job.job
    echo "job $job ended with $?: $(</tmp/out) (job $job is over)"
done
"#;

/// What differs between the two sides of a command line.
struct Side {
    device: &'static str,
    /// The GID indices and the addresses, for IPv4 and for IPv6.
    gids: [&'static str; 2],
    addresses: [&'static str; 2],
}

const OURS: Side =
    Side { device: DEVICE, gids: ["0", "1"], addresses: ["198.51.100.2", "fd00::2"] };
const THEIRS: Side =
    Side { device: "rxe0", gids: ["1", "2"], addresses: ["198.51.100.1", "fd00::1"] };

/// Both sides' words, the server's own, and the client's own.
#[rustfmt::skip]
const CASES: &[[&str; 3]] = &[
    ["ibv_rc_pingpong -d DEVICE -g GID4 -c -e -n 5 -s 9001 -m 256", "", "SERVER4"],
    ["ibv_rc_pingpong -d DEVICE -g GID6 -c -e -n 5 -s 70000 -m 4096", "", "SERVER4"],
    ["ibv_srq_pingpong -d DEVICE -g GID4 -c -e -n 8 -q 4 -m 512", "", "SERVER4"],
    ["ibv_uc_pingpong -d DEVICE -g GID4 -c -e -n 5 -s 5000 -m 2048", "", "SERVER4"],
    ["ibv_ud_pingpong -d DEVICE -g GID4 -c -e -n 5 -s 1001", "", "SERVER4"],
    ["ibv_ud_pingpong -d DEVICE -g GID6 -c -e -n 5 -s 4096", "", "SERVER4"],
    ["ib_send_bw -d DEVICE -x GID4 -F -u 18 -n 5 -m 1024", "", "SERVER4"],
    ["ib_write_bw -d DEVICE -x GID4 -F -u 18 -n 5", "", "SERVER4"],
    ["ib_read_bw -d DEVICE -x GID4 -F -u 18 -n 5 -s 300000", "", "SERVER4"],
    ["ib_atomic_bw -d DEVICE -x GID4 -F -u 18 -n 5 -A CMP_AND_SWAP", "", "SERVER4"],
    ["ib_send_bw -d DEVICE -R -F -n 5", "", "SERVER4"],
    ["ib_write_bw -d DEVICE -R -F -n 5", "", "SERVER4"],
    ["ib_read_bw -d DEVICE -R -F -n 5", "", "SERVER4"],
    ["ib_atomic_bw -d DEVICE -R -F -n 5", "", "SERVER4"],
    ["rping -V -C 3 -S 60000", "-s", "-c -a SERVER4"],
    ["rping -V -C 3 -a SERVER6", "-s", "-c"],
    ["ucmatose -c 2 -C 3", "", "-s SERVER4"],
    ["udaddy -c 2 -C 3", "", "-s SERVER4"],
];

fn line(side: &Side, server: &Side, words: [&str; 2]) -> String {
    let names = ["DEVICE", "GID4", "GID6", "SERVER4", "SERVER6"];
    let values = [&[side.device][..], &side.gids, &server.addresses].concat();
    names.iter().zip(values).fold(words.join(" "), |line, (name, value)| line.replace(name, value))
}

struct Meeting<'a> {
    host: &'a Fabric,
    machine: &'a SoftRoce,
    guest: Process,
    jobs: usize,
}

impl Meeting<'_> {
    fn start_job(&mut self, line: &str) -> String {
        let (job, shared) = (self.jobs, self.machine.shared());
        std::fs::write(shared.join("next"), line).unwrap();
        std::fs::rename(shared.join("next"), shared.join(format!("{job}.job"))).unwrap();
        self.jobs += 1;
        format!("job {job}")
    }

    fn finish_job(&mut self, job: &str, line: &str) {
        self.guest.wait_for_output(&format!("{job} is over"));
        let all = self.guest.stdout();
        let (_, output) = all.split_once(&format!("{job} ended with ")).unwrap();
        assert!(output.starts_with("0:") && !output.contains("invalid data"), "{line}: {output}");
    }

    fn ours(&self, line: &str) -> Command {
        self.host.run("env").words(line).timeout(PATIENCE)
    }

    fn meet(&mut self, &[both, server, client]: &[&str; 3]) {
        let by_tcp = both.contains("GID");
        let theirs = line(&THEIRS, &THEIRS, [both, server]);
        let job = self.start_job(&format!("server {} {theirs}", if by_tcp { "tcp" } else { "cm" }));
        self.guest.wait_for_output(&format!("{job} listens"));
        let as_client = self.ours(&line(&OURS, &THEIRS, [both, client])).succeed();
        self.finish_job(&job, &theirs);

        let mut ours = self.ours(&line(&OURS, &OURS, [both, server])).spawn();
        if by_tcp {
            ours.wait_for_port(PORT)
        } else {
            wait_for_listener(self.host, &mut ours)
        }
        let theirs = line(&THEIRS, &OURS, [both, client]);
        let job = self.start_job(&format!("client {theirs}"));
        self.finish_job(&job, &theirs);
        for output in [as_client, ours.succeed()] {
            assert!(!output.stdout.contains("invalid data"), "{output}");
        }
    }
}

/// Has tshark judge every packet, and checks that each encodes to the bytes that it came as.
fn check_capture(host: &Fabric) {
    let fields = "_ws.malformed ip.id ip.src ipv6.src ip.dst ipv6.dst udp.srcport udp.payload infiniband.bth.opcode";
    let tshark =
        host.plain("tshark").privileged().timeout(PATIENCE).words("-r wire.pcapng -T fields");
    // It would otherwise take the programs' bytes for other protocols, by their look.
    let tshark = tshark.words("--disable-heuristic eth_over_ib --disable-heuristic mellanox_eoib");
    let guessed = "smc smb_direct rpcordma nvme-rdma lnet iser infiniband_sdp fcoib".split(' ');
    let tshark = tshark.args(guessed.flat_map(|protocol| ["--disable-protocol", protocol]));
    let table = tshark.args(fields.split(' ').flat_map(|field| ["-e", field])).succeed().stdout;
    let mut senders = std::collections::BTreeSet::new();
    for row in table.lines() {
        let cells: Vec<_> = row.split('\t').collect();
        let ["", id, source4, source6, to4, to6, port, payload, opcode] = cells[..] else {
            panic!("tshark finds this malformed: {row}");
        };
        let address = |narrow: &str, wide| (narrow.to_owned() + wide).parse::<IpAddr>().unwrap();
        let source = SocketAddr::new(address(source4, source6), port.parse().unwrap());
        let envelope = Envelope { source, destination: address(to4, to6) };
        let byte = |at| u8::from_str_radix(&payload[at..at + 2], 16).unwrap();
        let bytes: Vec<_> = (0..payload.len()).step_by(2).map(byte).collect();
        let mut solved = 0;
        let (packet, payload) = envelope.open(&mut solved, &bytes).unwrap();
        assert_eq!(solved, id.get(2..).map_or(0, |id| u16::from_str_radix(id, 16).unwrap()));
        let again = Train::single(&envelope, &packet, payload);
        assert_eq!(again[..again.len() - 4], bytes[..bytes.len() - 4]);
        assert_eq!(packet.opcode().to_string(), opcode);
        senders.insert(source.ip());
    }
    assert_eq!(senders.len(), 4);
}

#[test]
fn stock_programs_run_against_the_kernels_device_both_ways() {
    let Some((hosts, machine)) = Cluster::network(2).zip(SoftRoce::new()) else { return };
    let host = &hosts[0];
    ip(
        host,
        "tuntap add tap0 mode tap\nlink set tap0 mtu 4200 up\naddress add 198.51.100.2/24 dev tap0",
    );
    ip(host, "address add fd00::2/64 dev tap0 nodad");
    let guest = machine.run_beside(host, ("tap0", "198.51.100.1/24"), "bash");
    // With two emulated CPUs on a busy machine, one spends its time waiting for the other.
    let guest = guest.env("RXE_GUEST_CPUS", "1").timeout(4 * PATIENCE).args(["-c", GUEST]).spawn();
    let _daemon = serve(host, "tap0", "");
    // It gives up its privileges before it would open a file itself.
    let script = "exec dumpcap -q -B 32 -i tap0 -f 'udp dst port 4791' -w - >wire.pcapng";
    let mut capture =
        host.plain("sh").privileged().timeout(4 * PATIENCE).args(["-c", script]).spawn();
    capture.wait_for_output("File:");

    let mut meeting = Meeting { host, machine: &machine, guest, jobs: 0 };
    CASES.iter().for_each(|case| meeting.meet(case));
    assert_eq!(["malformed", "bad_crc", "unsent"].map(|name| count(host, name)), [0; 3]);
    capture.signal(Signal::TERM);
    capture.succeed();
    check_capture(host);
}
