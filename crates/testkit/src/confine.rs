//! What a program under test is denied: root, system calls, the network and room in `/dev/shm`.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;

use crate::is_root;

/// The user and group `nobody`.
pub const NOBODY: u32 = 65534;

/// The restrictions that a process takes on before it executes its program.
#[derive(Clone, Default)]
pub(crate) struct Confinement {
    pub(crate) user: Option<u32>,
    pub(crate) deny_process_vm: bool,
    pub(crate) deny_bpf: bool,
    pub(crate) namespaces: Option<Arc<Namespaces>>,
    pub(crate) cpu: Option<usize>,
}

impl Confinement {
    pub(crate) fn apply(&self, command: &mut Command, directory: &Path) {
        let confinement = self.clone();
        let directory = std::ffi::CString::new(directory.as_os_str().as_encoded_bytes());
        let directory = directory.expect("a path has no NUL");
        let enter = move || {
            confinement.enter()?;
            // Joining a mount namespace resets the working directory, so this comes after.
            Ok(rustix::process::chdir(directory.as_c_str())?)
        };
        // SAFETY: the closure only makes system calls; it neither allocates nor takes a lock.
        unsafe { command.pre_exec(enter) };
    }

    fn enter(&self) -> io::Result<()> {
        for namespace in self.namespaces.iter().flat_map(|namespaces| &namespaces.files) {
            // SAFETY: the call takes no pointer, and the descriptor is open.
            check(unsafe { libc::setns(namespace.as_raw_fd(), 0) })?;
        }
        if let Some(cpu) = self.cpu {
            let mut cpus = rustix::thread::CpuSet::new();
            cpus.set(cpu);
            rustix::thread::sched_setaffinity(None, &cpus)?;
        }
        if let Some(id) = self.user {
            // SAFETY: an empty list is never read, and the other calls take no pointer.
            unsafe {
                check(libc::setgroups(0, std::ptr::null()))?;
                check(libc::setgid(id))?;
                check(libc::setuid(id))?;
            }
        }
        if self.deny_process_vm {
            deny(libc::SYS_process_vm_readv)?;
            deny(libc::SYS_process_vm_writev)?;
        }
        if self.deny_bpf {
            deny(libc::SYS_bpf)?;
        }
        // Its own process group shields the program from Ctrl-C, so tie its life to the test's.
        Ok(rustix::process::set_parent_process_death_signal(Some(crate::Signal::KILL))?)
    }
}

fn check(result: libc::c_int) -> io::Result<()> {
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// Makes a system call fail with EPERM, as container runtimes do.
fn deny(call: libc::c_long) -> io::Result<()> {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W};
    let op = |code: u32, k: u32, jt: u8| libc::sock_filter { code: code as u16, jt, jf: 0, k };
    let mut filter = [
        op(BPF_LD | BPF_W | BPF_ABS, std::mem::offset_of!(libc::seccomp_data, nr) as u32, 0),
        op(BPF_JMP | BPF_JEQ, call as u32, 1),
        op(BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
        op(BPF_RET, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32, 0),
    ];
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true)?;
    let mode = libc::c_ulong::from(libc::SECCOMP_MODE_FILTER);
    // SAFETY: `program` and the filter that it points to outlive the call, which copies them.
    check(unsafe { libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const program) })
}

/// The address of the one interface, besides loopback, of a private network.
pub const PRIVATE_ADDRESS: &str = "192.0.2.1";

/// Namespaces for a fabric's programs, kept alive by an idle process.
pub(crate) struct Namespaces {
    keeper: Child,
    files: Vec<File>,
}

impl Namespaces {
    /// Makes a `/dev/shm` of this size, a network that leads nowhere, or both.
    pub(crate) fn new(shm_bytes: Option<u64>, network: bool) -> io::Result<Self> {
        // Without IPv6 there is no address that becomes usable only after a delay.
        let interfaces = format!(
            "ip link add eth0 type veth peer name end0
             ip address add {PRIVATE_ADDRESS}/24 dev eth0
             for name in eth0 end0; do ip link set $name addrgenmode none; done
             for name in lo eth0 end0; do ip link set $name up; done\n"
        );
        Self::make(shm_bytes, network.then_some(&interfaces))
    }

    /// Makes a network without interfaces.
    pub(crate) fn empty_network(shm_bytes: Option<u64>) -> io::Result<Self> {
        Self::make(shm_bytes, Some(""))
    }

    /// The id of a process that is in them.
    pub(crate) fn id(&self) -> u32 {
        self.keeper.id()
    }

    fn make(shm_bytes: Option<u64>, interfaces: Option<&str>) -> io::Result<Self> {
        let mut unshare = Command::new("unshare");
        let mut kinds = vec!["mnt"];
        let mut script = String::from("PATH=$PATH:/usr/sbin:/sbin\n");
        if !is_root() {
            unshare.args(["--user", "--map-current-user", "--keep-caps"]);
            kinds.insert(0, "user");
        }
        if let Some(bytes) = shm_bytes {
            script += &format!("mount -t tmpfs -o size={bytes} shm /dev/shm\n");
        }
        if let Some(interfaces) = interfaces {
            unshare.arg("--net");
            kinds.push("net");
            script += &format!("mount -t sysfs sysfs /sys\n{interfaces}");
        }
        unshare.args(["--mount", "sh", "-ec", &(script + "echo ready; exec cat")]);
        let keeper = unshare.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let mut made = Self { keeper, files: Vec::new() };

        let stdout = made.keeper.stdout.take().expect("stdout is piped");
        if BufReader::new(stdout).read_line(&mut String::new())? == 0 {
            return Err(io::Error::other("this user may not make them"));
        }
        for kind in kinds {
            made.files.push(File::open(format!("/proc/{}/ns/{kind}", made.keeper.id()))?);
        }
        Ok(made)
    }

    /// How a process outside the namespace reaches the absolute path `inside`.
    pub(crate) fn reach(&self, inside: &Path) -> PathBuf {
        format!("/proc/{}/root{}", self.keeper.id(), inside.display()).into()
    }
}

impl Drop for Namespaces {
    fn drop(&mut self) {
        let _ = self.keeper.kill();
        let _ = self.keeper.wait();
    }
}
