//! An agent that runs the task with the least worst-case time first. A runtime's host starts it.

use cordage_agent::Agent;
use cordage_tasks::agent::Ranked;

fn main() -> cordage_agent::Result<()> {
    let mut policy = Ranked::by(|task| (task.worst_case.is_none(), task.worst_case));
    Err(Agent::from_env()?.run(&mut policy))
}
