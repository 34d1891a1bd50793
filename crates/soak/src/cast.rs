//! Who runs where, and what each may fail from.
//!
//! | Host | For the whole run | Killed now and then |
//! |---|---|---|
//! | h1 | daemon, redis-1, client-1, store-a, server-v | client-local, store-b, two ranks |
//! | h2 | | daemon, redis-2, client-2, server-w, a rank |
//! | h3 | | daemon, client-3, store-c, a rank |

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;

use cordage_testkit::{Cluster, Command, NOBODY, repository};

use crate::program::Program;
use crate::schedule::Cause;
use crate::volume::{self, Checker};
use crate::witness::{Meter, Witness};
use crate::{Flaw, Soak, Workload};

pub const HOSTS: usize = 3;
pub const RANKS: usize = 4;
pub const MPI_PROGRAM: &str = "soak-mpi";
pub const STEADY: [&str; 4] = ["redis-1", "client-1", "store-a", "server-v"];
pub const MORTAL: [&str; 8] =
    ["mpi", "redis-2", "client-2", "client-3", "client-local", "store-b", "store-c", "server-w"];
const STORAGE_USER: u32 = 60_921;

/// Each workload is a tenant, so that it has an account of its own.
pub fn policy() -> String {
    let tenant = |name, user| format!("[tenant.{name}]\nusers = [{user}]\n");
    let tenants = [tenant("mpi", 0), tenant("redis", NOBODY), tenant("volumes", STORAGE_USER)];
    format!("timeout = '3 s'\n{}", tenants.concat())
}

#[derive(Default)]
pub struct Cast {
    pub programs: Vec<Program>,
    pub witnesses: Vec<Witness>,
    /// Each volume, and the command that shows its state.
    pub volumes: Vec<(&'static str, Command)>,
    checkers: Vec<Arc<()>>,
}

struct Casting<'a> {
    cast: Cast,
    cluster: &'a Cluster,
    soak: &'a Soak,
}

impl Cast {
    pub fn new(cluster: &Cluster, soak: &Soak) -> Self {
        let mut casting = Casting { cast: Self::default(), cluster, soak };
        let is_wanted = |workload| soak.flaw.is_none_or(|flaw| flaw.workload() == workload);
        if is_wanted(Workload::Volumes) {
            casting.volumes();
        }
        if is_wanted(Workload::Redis) {
            casting.redis();
        }
        if is_wanted(Workload::Mpi) {
            casting.mpi();
        }
        casting.cast
    }

    pub fn program(&mut self, name: &str) -> &mut Program {
        self.programs.iter_mut().find(|program| program.name == name).expect("a program's name")
    }
}

/// What can come between two hosts.
fn between(hosts: impl IntoIterator<Item = usize>) -> Vec<Cause> {
    hosts.into_iter().flat_map(|host| [Cause::Daemon(host), Cause::Network(host)]).collect()
}

impl Casting<'_> {
    fn add(&mut self, name: &'static str, host: usize, excuses: Vec<Cause>, command: Command) {
        self.cast.programs.push(Program::new(name, Some(host), excuses, move |_| command.clone()));
    }

    /// Adds a witness, and returns its journal.
    fn witness(&mut self, name: &'static str, excuses: Vec<Cause>, meter: Meter) -> PathBuf {
        let journal = self.cluster[0].scratch().join(format!("{name}.journal"));
        self.cast.witnesses.push(Witness::new(name, &journal, excuses, meter));
        journal
    }

    fn is_flawed(&self) -> bool {
        matches!(self.soak.flaw, Some(Flaw::WrongData(_)))
    }

    fn soundness(&self) -> &'static str {
        if self.is_flawed() { "flawed" } else { "sound" }
    }

    fn compile(&self, compiler: &str, source: &str, name: &str) -> PathBuf {
        let program = self.cluster[0].scratch().join(name);
        (Command::host(compiler).env("OMPI_CC", "cc"))
            .words("-std=gnu11 -O1 -Wall -Wextra -Werror -o")
            .args([&program, &repository().join("crates/soak/c").join(source)])
            .succeed();
        self.cluster[0].stage(program)
    }

    /// The server of v outlives both of its stores, and store a outlives the server of w.
    fn volumes(&mut self) {
        let cluster = self.cluster;
        let block = |host: usize, words: &str| {
            cluster[host].as_user(STORAGE_USER, cluster[host].cordage()).arg("block").words(words)
        };
        let its_daemon = |host| Vec::from_iter((host > 0).then_some(Cause::Daemon(host)));
        for (name, host) in [("store-a", 0), ("store-b", 0), ("store-c", 2)] {
            let words = format!("store --name {} --file {name} --size 24MiB", &name[6..]);
            self.add(name, host, its_daemon(host), block(host, &words));
        }
        let cached = "a@h1,c@h3 --cache cache --cache-size 3MiB --cache-mode write-back";
        for (name, volume, host, stores) in
            [("server-v", "v", 0, "b,c@h3"), ("server-w", "w", 1, cached)]
        {
            let words = format!(
                "serve --volume {volume} --size {} --nbd-socket nbd --store-timeout 3s \
                 --io-timeout 1h --stores {stores}",
                volume::BYTES
            );
            self.add(name, host, its_daemon(host), block(host, &words));
            self.cast.volumes.push((volume, block(host, "status --json --volume").arg(volume)));

            let excuses = [its_daemon(host), vec![Cause::Death(name)]].concat();
            let witness = ["volume-v", "volume-w"][host];
            let journal = self.witness(witness, excuses, Meter::Tenant("volumes"));
            let journal = File::options().append(true).open(journal).expect("open the journal");
            let socket = cluster[host].scratch().join(format!("home-{STORAGE_USER}/nbd"));
            let seed = self.soak.seed.wrapping_add(host as u64);
            self.cast.checkers.push(Checker::start(socket, journal, seed, self.is_flawed()));
        }
    }

    /// Nothing excuses an exit: without its daemon, a connection goes on by TCP or is reset.
    fn redis(&mut self) {
        let (cluster, client) = (self.cluster, self.compile("cc", "redis.c", "soak-redis"));
        let servers = [("redis-1", 6379), ("redis-2", 6380)];
        for (host, (name, port)) in servers.into_iter().enumerate() {
            let server = (cluster[host].run_with(&["--sockets"], "redis-server"))
                .words(&format!("--port {port} --protected-mode no --loglevel warning"))
                // A client that is killed behind a cut leaves a connection that only a probe can end.
                .words("--tcp-keepalive 5")
                .args(["--save", ""]);
            self.add(name, host, Vec::new(), server);
        }
        for (name, host, server) in
            [("client-1", 0, 1), ("client-2", 1, 0), ("client-3", 2, 0), ("client-local", 0, 0)]
        {
            let (server_name, port) = servers[server];
            let (mut excuses, address, peer, path) = match host == server {
                true => (Vec::new(), "127.0.0.1".into(), "127.0.0.1".into(), "channel"),
                false => {
                    let peer = cluster.address(host.max(server));
                    (between([host, server]), cluster.address(server), peer, "fabric")
                }
            };
            excuses.push(Cause::Death(server_name));
            let journal = self.witness(name, excuses, Meter::Sockets { port, peer, path });
            let command = match self.soak.flaw {
                Some(Flaw::Bypass) => cluster[host].plain(&client),
                _ => cluster[host].run_with(&["--sockets"], &client),
            };
            let words = format!("{} {name} {address} {port}", self.soundness());
            self.add(name, host, Vec::new(), command.arg(journal).words(&words));
        }
    }

    fn mpi(&mut self) {
        let (cluster, program) = (self.cluster, self.compile("mpicc", "mpi.c", MPI_PROGRAM));
        let journal = self.witness("mpi", Vec::new(), Meter::Tenant("mpi"));
        let hosts = [0, 0, 1, 2].map(|host| cluster.address(host)).join(",");
        // The job's processes leave its process group, but none outlives its namespace.
        let mpirun = (cluster[0].plain("unshare").privileged())
            .words("--pid --fork --kill-child cordage run -- mpirun --allow-run-as-root --bind-to none")
            .words("--mca pml ucx -x UCX_TLS=rc_verbs,ud_verbs,self -x UCX_HANDLE_ERRORS=none")
            .words("--mca btl self --mca plm_rsh_no_tree_spawn 1 --leave-session-attached")
            .words(&format!("-np {RANKS} --host {hosts} --mca plm_rsh_agent"))
            .arg(cluster.remote_shell());
        let (sessions, soundness) = (cluster[0].scratch().join("mpi"), self.soundness());
        let command = move |job: u64| {
            // A job that is killed leaves its files.
            let _ = std::fs::remove_dir_all(&sessions);
            let session = sessions.join(job.to_string());
            std::fs::create_dir_all(&session).expect("make a directory for the job");
            (mpirun.clone().words("--mca orte_tmpdir_base").args([&session, &program, &journal]))
                .words(&format!("{soundness} {job}"))
        };
        let excuses = [between(0..HOSTS), vec![Cause::Death("mpi")]].concat();
        self.cast.programs.push(Program::new("mpi", None, excuses, command));
    }
}
