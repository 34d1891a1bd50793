//! The hosts and their programs, and how faults are done to them.

use std::path::PathBuf;

use cordage_testkit::{Cluster, Signal, have_program, skip};

use crate::cast::{self, Cast, HOSTS, STEADY};
use crate::gauges::Gauges;
use crate::program::{check_for_crash, log};
use crate::schedule::{Damage, Fault};
use crate::{Flaw, Soak};

pub struct Site {
    pub cast: Cast,
    pub cluster: Cluster,
    /// Those that have begun and not ended.
    faults: Vec<Fault>,
    /// The log of each host's previous daemon.
    old_logs: [String; HOSTS],
}

impl Site {
    pub fn new(soak: &Soak) -> Option<Self> {
        let needed = ["nft", "mpirun", "mpicc", "redis-server"];
        if let Some(missing) = needed.into_iter().find(|program| !have_program(program)) {
            skip(&format!("the soak needs {missing}"));
            return None;
        }
        let cluster = Cluster::start(HOSTS, &cast::policy())?;
        let cast = Cast::new(&cluster, soak);
        Some(Self { cast, cluster, faults: Vec::new(), old_logs: Default::default() })
    }

    pub fn begin(&mut self, fault: Fault) -> Result<(), String> {
        self.faults.push(fault);
        match fault {
            Fault::Kill(name) => self.cast.program(name).end()?,
            Fault::KillRank(index) => self.cast.program("mpi").kill_rank(index),
            Fault::Stop(name) => self.cast.program(name).signal(Signal::STOP),
            Fault::KillDaemon(host) => {
                let (name, output) = (daemon(host), self.cluster[host].kill_daemon());
                self.old_logs[host] = log(&format!("{name}, which was killed"), "", &output.stderr);
                check_for_crash(&name, &output)?;
            }
            Fault::StopDaemon(host) => self.cluster[host].with_daemon(|it| it.signal(Signal::STOP)),
            Fault::Network(..) => self.filter(),
        }
        Ok(())
    }

    pub fn heal(&mut self, fault: Fault) -> Result<(), String> {
        self.faults.retain(|other| *other != fault);
        match fault {
            Fault::Kill(_) => {}
            Fault::KillRank(_) => self.cast.program("mpi").end()?,
            Fault::Stop(name) => self.cast.program(name).signal(Signal::CONT),
            Fault::KillDaemon(host) => {
                self.cluster[host].start_daemon();
                // Their devices have failed for good, so an operator would restart them.
                let programs = self.cast.programs.iter_mut();
                programs
                    .filter(|it| it.host.is_none_or(|at| at == host))
                    .try_for_each(|it| it.end())?;
            }
            Fault::StopDaemon(host) => self.cluster[host].with_daemon(|it| it.signal(Signal::CONT)),
            Fault::Network(..) => self.filter(),
        }
        Ok(())
    }

    fn filter(&self) {
        for here in 0..HOSTS {
            let rule = |fault: &Fault| {
                let Fault::Network(host, damage) = *fault else { return None };
                let from = match host == here {
                    true => "iifname eth0".into(),
                    false => format!("ip saddr {}", self.cluster.address(host)),
                };
                let reset = |end| format!("{from} tcp {end} 7470 reject with tcp reset\n");
                match damage {
                    Damage::Deaf | Damage::Loss if host != here => None,
                    Damage::Cut | Damage::Deaf => Some(format!("{from} drop\n")),
                    Damage::Loss => Some(format!("{from} numgen random mod 20 0 drop\n")),
                    Damage::Reset => Some(reset("sport") + &reset("dport")),
                }
            };
            self.cluster.filter(here, &self.faults.iter().filter_map(rule).collect::<String>());
        }
    }

    /// Whether a fault keeps a program from being started.
    pub fn holds_down(&self, name: &'static str, host: usize) -> bool {
        self.faults.iter().any(|&it| it == Fault::Kill(name) || it == Fault::KillDaemon(host))
    }

    fn living_daemons(&self) -> impl Iterator<Item = usize> {
        (0..HOSTS).filter(|&host| !self.faults.contains(&Fault::KillDaemon(host)))
    }

    pub fn check_daemons(&self) -> Result<(), String> {
        match self
            .living_daemons()
            .find(|&host| self.cluster[host].with_daemon(|it| it.has_ended()))
        {
            Some(host) => Err(format!("{} ended, and no fault explains it", daemon(host))),
            None => Ok(()),
        }
    }

    /// A host's `/dev/shm`, which has its fabric's directory and the sockets' channels.
    fn shared_memory(&self, host: usize) -> PathBuf {
        let mut directory = self.cluster[host].directory_from_outside();
        directory.pop();
        directory
    }

    pub fn measure(&self, gauges: &mut Gauges) {
        gauges.measure_process(&daemon(0), self.cluster[0].with_daemon(|it| it.id()));
        for program in self.cast.programs.iter().filter(|it| STEADY.contains(&it.name)) {
            program.id().into_iter().for_each(|pid| gauges.measure_process(program.name, pid));
        }
        for host in 0..HOSTS {
            gauges.measure_directory(
                &format!("/dev/shm of h{}", host + 1),
                &self.shared_memory(host),
            );
        }
    }

    /// Does what a flaw does in each episode.
    pub fn sabotage(&mut self, flaw: Flaw, episode: usize) {
        match flaw {
            Flaw::WrongData(_) | Flaw::Bypass => {}
            Flaw::Death => self.cast.program("store-b").signal(Signal::KILL),
            Flaw::Break => {
                self.cluster[0].plain("redis-cli").words("client kill type normal").succeed();
            }
            Flaw::Hang => self.cast.program("redis-2").signal(Signal::STOP),
            Flaw::Leak => {
                self.cast.program("client-1").signal(Signal::USR1);
                for index in 0..64 {
                    let file = self.shared_memory(2).join(format!("litter-{episode}-{index}"));
                    std::fs::write(file, vec![1; 128 << 10]).expect("leave a file");
                }
            }
        }
    }

    pub fn logs(&self) -> String {
        let daemons = self.living_daemons().map(|host| {
            log(&daemon(host), "", &self.cluster[host].with_daemon(|daemon| daemon.stderr()))
        });
        let programs = self.cast.programs.iter().map(|program| program.logs());
        self.old_logs.iter().cloned().chain(daemons).chain(programs).collect()
    }
}

fn daemon(host: usize) -> String {
    format!("daemon of h{}", host + 1)
}
