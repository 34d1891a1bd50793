//! `cordage fault`: the rules that stand on a running fabric.

mod keeper;
mod launch;

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::{Args, Subcommand};
use cordage_fabric::Fabric;
use cordage_fabric::faults::{Board, Entry, Rule, parse_file};
use serde_json::json;

pub use self::launch::Launch;
use crate::FabricOption;

/// How long a change waits for the processes to take it up.
const PATIENCE: Duration = Duration::from_secs(10);
const MAX_FILE: u64 = 1 << 20;

const SYNTAX: &str = "\
A rule is ACTION[:KEY=VALUE,...]. Join several values with +.

Actions:
  fail:call=reg_mr,errno=ENOMEM     a call fails
  complete:status=retry-exceeded    a request completes with an error
  drop[:dir=out|in|both]            frames are lost
  delay:time=5ms[,jitter=1ms]       frames leave later
  cap:bandwidth=100Mbit/s           frames leave no faster
  rnr                               a message finds no receive
  port-down, port-up                the port changes, with its event
  kill-qp, kill-device              a queue pair or the device fails
  reject[:reason=28]                a connection is rejected
  timeout[:time=1s]                 a connection request is never answered
  partition:host=a[,peer=b]         no frame passes between the hosts

Where:  process=NAME  pid=N  host=NAME  device=cordage1  peer=HOST  qp=N  op=send
Which:  nth=5  nth=5..9  nth=5..  every=10  rate=1%  seed=7  count=3
When:   after=1s  for=200ms";

#[derive(Args)]
#[command(mut_arg("fabric", |option| option.global(true)), after_help = SYNTAX)]
pub struct Options {
    #[command(flatten)]
    fabric: FabricOption,

    /// Under a daemon, the tenant whose rules are meant [default: your own; for an operator, all]
    #[arg(long, value_name = "NAME", global = true)]
    tenant: Option<String>,

    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    /// Put rules in force, for running processes and for later ones
    #[command(after_help = SYNTAX)]
    Add {
        /// A rule, such as drop:rate=1%,seed=7
        #[arg(value_name = "RULE", required_unless_present = "faults")]
        rules: Vec<String>,

        /// A file with a rule on each line
        #[arg(long, value_name = "FILE", alias = "file")]
        faults: Vec<PathBuf>,
    },
    /// Show the rules, and how often each has fired
    List {
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Remove rules, and say how often each fired
    Clear {
        /// The rules' numbers [default: all]
        #[arg(value_name = "ID")]
        ids: Vec<u64>,
    },
}

pub fn fault(options: Options) -> Result<()> {
    let fabric = Fabric::open(&options.fabric.options()?)?;
    let boards = |create| Board::all(&fabric, options.tenant.clone(), create);
    let lines = match options.action {
        Action::Add { rules, faults } => {
            let rules = read_rules(&rules, &faults)?;
            add(&mut boards(true)?, &rules)?
        }
        Action::List { json } => list(&boards(false)?, json),
        Action::Clear { ids } => clear(&boards(false)?, &ids)?,
    };
    Ok(lines.iter().try_for_each(|line| writeln!(io::stdout(), "{line}"))?)
}

fn read_rules(texts: &[String], files: &[PathBuf]) -> Result<Vec<Rule>> {
    let mut rules = Vec::new();
    for file in files {
        rules.extend(read_file(file).with_context(|| format!("the rules file {file:?}"))?);
    }
    for text in texts {
        rules.push(text.parse()?);
    }
    Ok(rules)
}

fn read_file(path: &Path) -> Result<Vec<Rule>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_FILE + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_FILE, "it is larger than 1 MiB");
    let text = String::from_utf8(bytes).map_err(|_| anyhow!("it is not UTF-8; save it as that"))?;
    let rules = parse_file(&text)?;
    ensure!(!rules.is_empty(), "it holds no rule");
    Ok(rules)
}

/// Waits until the changes to a board are in force.
fn publish(board: &Board<'_>) -> Result<()> {
    for pid in board.publish(PATIENCE)? {
        let text = "has not answered; it will follow when it runs again";
        writeln!(io::stderr(), "cordage: warning: process {pid} {text}")?;
    }
    Ok(())
}

/// A rule's number, with its tenant where numbers alone would be ambiguous.
fn label(boards: &[Board<'_>], board: &Board<'_>, entry: &Entry) -> String {
    match board.tenant().filter(|_| boards.len() > 1) {
        Some(tenant) => format!("rule {} of the tenant {tenant:?}", entry.id),
        None => format!("rule {}", entry.id),
    }
}

/// The end of a sentence about how a rule has fared.
fn outcome(entry: &Entry) -> String {
    let times = |count| if count == 1 { "once".into() } else { format!("{count} times") };
    match (entry.fired, entry.matched) {
        (0, 0) => "never fired: nothing matched it".into(),
        (0, matched) => format!("never fired, though it matched {}", times(matched)),
        (fired, matched) if fired >= matched => format!("fired {}", times(fired)),
        (fired, matched) => format!("fired {} in {matched} matches", times(fired)),
    }
}

fn add(boards: &mut [Board<'_>], rules: &[Rule]) -> Result<Vec<String>> {
    ensure!(!boards.is_empty(), "the fabric has no tenant that you may break");
    let mut added: Vec<Vec<Entry>> = Vec::new();
    for index in 0..boards.len() {
        let entries = boards[index].add(rules, 0).inspect_err(|_| {
            for (board, entries) in boards.iter().zip(&added) {
                entries.iter().for_each(|entry| board.remove(entry));
            }
        });
        added.push(entries?);
    }
    boards.iter().try_for_each(publish)?;
    let each =
        boards.iter().zip(&added).flat_map(|(board, it)| it.iter().map(move |it| (board, it)));
    Ok(each.map(|(board, it)| format!("added {}: {}", label(boards, board, it), it.rule)).collect())
}

fn entries<'a, 'b>(boards: &'a [Board<'b>]) -> Vec<(&'a Board<'b>, Entry)> {
    let of = |board: &'a Board<'b>| board.entries().into_iter().map(move |entry| (board, entry));
    boards.iter().flat_map(of).collect()
}

fn list(boards: &[Board<'_>], json: bool) -> Vec<String> {
    let entries = entries(boards);
    let scope = |entry: &Entry| if entry.of_run { "run" } else { "all" };
    if json {
        let rules = entries.iter().map(|(board, entry)| {
            json!({
                "id": entry.id, "tenant": board.tenant(), "scope": scope(entry),
                "rule": entry.rule.to_string(), "matches": entry.matched, "hits": entry.fired,
            })
        });
        return vec![json!({ "version": 1, "rules": Vec::from_iter(rules) }).to_string()];
    }
    if entries.is_empty() {
        return vec!["no rules".into()];
    }
    let width = boards.iter().filter_map(|it| Some(it.tenant()?.len().max(6) + 2)).max();
    let row = |tenant: &str, [id, scope, matches, hits, rule]: [&dyn std::fmt::Display; 5]| {
        let width = width.unwrap_or_default();
        format!("{tenant:width$.width$}{id:>4}  {scope:5}  {matches:>9}  {hits:>9}  {rule}")
    };
    let rows = entries.iter().map(|(board, it)| {
        row(
            board.tenant().unwrap_or_default(),
            [&it.id, &scope(it), &it.matched, &it.fired, &it.rule],
        )
    });
    [row("TENANT", [&"ID", &"SCOPE", &"MATCHES", &"HITS", &"RULE"])]
        .into_iter()
        .chain(rows)
        .collect()
}

fn clear(boards: &[Board<'_>], ids: &[u64]) -> Result<Vec<String>> {
    let mut entries = entries(boards);
    for id in ids {
        match entries.iter().filter(|(_, entry)| entry.id == *id).count() {
            0 => bail!("there is no rule {id}; `cordage fault list` shows the rules"),
            1 => {}
            _ => bail!("several tenants have a rule {id}; choose one with --tenant"),
        }
    }
    entries.retain(|(_, entry)| ids.is_empty() || ids.contains(&entry.id));
    entries.iter().for_each(|(board, entry)| board.remove(entry));
    boards.iter().try_for_each(publish)?;
    let line = |(board, entry): &(&Board<'_>, Entry)| {
        format!(
            "cleared {} ({}), which {}",
            label(boards, board, entry),
            entry.rule,
            outcome(entry)
        )
    };
    Ok(entries.iter().map(line).collect())
}
