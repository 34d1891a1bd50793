//! A real device beside `cordage0`, in the Soft-RoCE guest.

use cordage_testkit::SoftRoce;

const SCRIPT: &str = r#"
echo listed $(ibv_devices | awk 'NR > 2 { print $1 }')
echo sysfs $(ls /sys/class/infiniband) $(cat /sys/class/infiniband/*/ports/1/link_layer)
echo files $(ls /dev/infiniband | grep uverbs)
ibv_devinfo -v >/dev/null
pingpong() {
    port=$1
    shift
    "$@" -p $port >/dev/null &
    until grep -q ":$(printf %04X $port) 0*:0000 0A" /proc/net/tcp*; do kill -0 $!; done
    "$@" -p $port 127.0.0.1 >/dev/null
    wait $!
}
pingpong 18001 ibv_rc_pingpong -d rxe0 -g 1 -n 7 -e
pingpong 18002 ibv_ud_pingpong -d rxe0 -g 1 -n 7 -s 256
pingpong 18003 ibv_srq_pingpong -d rxe0 -g 1 -n 7 -q 2
pingpong 18004 ibv_rc_pingpong -d cordage0 -n 10 -e
echo carried $(cat /sys/class/infiniband/cordage0/ports/1/counters/port_xmit_packets).
"#;

#[test]
fn a_real_device_is_listed_second_and_carries_its_own_traffic() {
    let Some(guest) = SoftRoce::new() else { return };
    let output = guest.run("cordage").args(["run", "--", "sh", "-ec", SCRIPT]).succeed();
    output
        .assert_contains("listed cordage0 rxe0")
        .assert_contains("sysfs cordage0 rxe0 InfiniBand Ethernet")
        .assert_contains("files uverbs0 uverbs255")
        .assert_contains("carried 20.");
}
