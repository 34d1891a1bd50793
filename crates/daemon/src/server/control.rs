//! What operators ask of the daemon.

use anyhow::{Context, Result, anyhow, bail, ensure};
use cordage_link::calls::{Command, Request, Subject};
use cordage_policy::{Config, State};

use super::Server;
use crate::cluster::check_reload;
use crate::listener::Listener;
use crate::{log, now, read_config};

impl Server {
    pub(super) fn operate(&mut self, request: Request) -> Result<String> {
        let config = self.fabric.governor.config();
        match request {
            Request::ShowPolicy { json: true } => Ok(config.to_json()),
            Request::ShowPolicy { json: false } => Ok(config.to_string()),
            Request::Command(command, subject) => self.command(command, subject),
            _ => self.reload(),
        }
    }

    /// Puts a config in force with its tenants' sockets, or changes nothing.
    pub(super) fn apply(&mut self, config: Config) -> Result<()> {
        let wanted: Vec<_> =
            config.tenants.iter().filter_map(|tenant| tenant.socket.clone()).collect();
        let missing = wanted
            .iter()
            .filter(|path| !self.listeners.iter().any(|(key, it)| *key != 0 && it.path == **path));
        let fresh = missing.map(|path| Listener::bind(path, 0o700)).collect::<Result<Vec<_>>>()?;
        config.warnings().iter().for_each(|warning| log!("warning: {warning}"));
        self.fabric.apply(now(), config)?;
        self.listeners.retain(|key, listener| *key == 0 || wanted.contains(&listener.path));
        for listener in fresh {
            self.last_listener += 1;
            self.listen(self.last_listener, listener)?;
        }
        self.close_cut_off();
        self.rebalance_due = Some(0);
        Ok(())
    }

    pub(super) fn reload(&mut self) -> Result<String> {
        let path = self.config_file.clone();
        let reloaded =
            path.context("the daemon was started without a config file").and_then(|path| {
                let config = read_config(&path)?;
                let same_user = config.daemon.user == self.fabric.governor.config().daemon.user;
                ensure!(same_user, "{path:?}: the daemon's user cannot change without a restart");
                let door =
                    |config: &Config| config.metrics.clone().map(|it| (it.listen, it.token_file));
                ensure!(
                    door(&config) == door(self.fabric.governor.config()),
                    "{path:?}: the metrics' address and token file cannot change without a restart"
                );
                let cluster = self.fabric.governor.config().cluster.as_ref();
                check_reload(cluster, config.cluster.as_ref())
                    .with_context(|| format!("{path:?}"))?;
                let interface = |config: &Config| config.roce.clone().map(|roce| roce.interface);
                ensure!(
                    interface(&config) == interface(self.fabric.governor.config()),
                    "{path:?}: the interface of [roce] cannot change without a restart"
                );
                self.apply(config).map(|()| format!("reloaded {path:?}"))
            });
        let reloaded = reloaded.context("the running policy stays as it is");
        reloaded.inspect(|text| log!("{text}")).inspect_err(|error| log!("{error:#}"))
    }

    fn command(&mut self, command: Command, subject: Subject) -> Result<String> {
        let (state, done) = match command {
            Command::Suspend => (State::Suspended, "suspended"),
            Command::Resume => (State::Running, "resumed"),
            Command::CutOff => (State::CutOff, "cut off"),
        };
        let (governor, members) = (&mut self.fabric.governor, self.fabric.members.values());
        let (result, text) = match subject {
            Subject::Tenant(name) => {
                (governor.set_tenant_state(&name, state), format!("{done} the tenant {name:?}"))
            }
            Subject::Process(pid) => {
                let seats: Vec<_> =
                    members.filter(|member| member.pid == pid).map(|member| member.seat).collect();
                if seats.is_empty() {
                    bail!("no process on the fabric has the id {pid}; `cordage status` lists them");
                }
                (
                    seats.into_iter().try_for_each(|seat| governor.set_endpoint_state(seat, state)),
                    format!("{done} process {pid}"),
                )
            }
        };
        result.map_err(|refusal| anyhow!("{refusal}"))?;
        self.fabric.review(&[]);
        self.close_cut_off();
        log!("{text}");
        Ok(text)
    }
}
