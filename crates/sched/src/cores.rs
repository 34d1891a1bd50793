//! The host's side of a core, for both mechanisms.

use cordage_agent::{Error, Host, Queue, QueueGuard, QueueKind, Result, TransactionId};
use rustix::thread::{CpuSet, sched_getaffinity};

use crate::{Account, Scheduling, State};

/// Resources below this number are cores, and the others are tasks.
pub(crate) const FIRST_TASK: u64 = CpuSet::MAX_CPU as u64;

pub(crate) type Guard<'a> = QueueGuard<'a, Scheduling>;

/// The cores that the calling thread may run on.
pub fn allowed_cores() -> Vec<usize> {
    let allowed = sched_getaffinity(None).unwrap_or_default();
    (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).collect()
}

pub(crate) fn set_of(cpus: &[usize]) -> CpuSet {
    let mut set = CpuSet::new();
    cpus.iter().for_each(|&cpu| set.set(cpu));
    set
}

pub(crate) struct Core {
    pub(crate) cpu: usize,
    pub(crate) work: Queue<Scheduling>,
    pub(crate) interrupts: Queue<Scheduling>,
}

impl Core {
    /// Makes the queues of each core, and publishes it as idle.
    pub(crate) fn all(host: &Host<Scheduling>, cpus: &[usize]) -> Result<Vec<Self>> {
        let allowed = allowed_cores();
        if cpus.is_empty() {
            return Err(Error::Invalid("a scheduler needs at least one core".into()));
        }
        let make = |(index, &cpu): (usize, &usize)| {
            if !allowed.contains(&cpu) {
                let why = format!("core {cpu} is not one that this process may use: {allowed:?}");
                return Err(Error::Invalid(why));
            }
            if cpus[..index].contains(&cpu) {
                return Err(Error::Invalid(format!("core {cpu} is named twice")));
            }
            let [work, interrupts] = [(); 2].map(|()| host.create_queue(QueueKind::InPlace));
            work.associate(cpu as u32);
            interrupts.associate(cpu as u32);
            let core = Self { cpu, work, interrupts };
            core.publish(&mut core.work.lock(), None, false);
            Ok(core)
        };
        cpus.iter().enumerate().map(make).collect()
    }

    pub(crate) fn publish(
        &self,
        guard: &mut Guard<'_>,
        running: Option<(Account, TransactionId)>,
        ticking: bool,
    ) {
        let state = State::Core {
            work: self.work.id(),
            interrupts: self.interrupts.id(),
            running,
            ticking,
        };
        guard.publish(self.cpu as u64, state).expect("the state is small");
    }
}

pub(crate) fn publish_ready(guard: &mut Guard<'_>, account: Account) {
    guard.publish(account.id, State::Ready(account)).expect("the state is small");
}
