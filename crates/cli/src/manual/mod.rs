//! What is made from the command line's definition: manual pages and completions. `cordage unpack`
//! writes them, with the shims, for an installation.

#[cfg(test)]
mod tests;

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, Command, CommandFactory};
use clap_complete::Shell;
use clap_mangen::Man;
use clap_mangen::roff::{Roff, bold, roman};

use crate::run::shims;
use crate::{Cli, sdk};

/// Where each shell looks for completions, under a prefix.
const COMPLETIONS: [(Shell, &str); 3] = [
    (Shell::Bash, "share/bash-completion/completions/cordage"),
    (Shell::Zsh, "share/zsh/site-functions/_cordage"),
    (Shell::Fish, "share/fish/vendor_completions.d/cordage.fish"),
];

#[derive(Args)]
pub struct Unpack {
    /// Where lib/cordage and share go: the directory above the executable's bin, such as /usr/local
    #[arg(value_name = "PREFIX")]
    prefix: PathBuf,
}

#[derive(Args)]
pub struct Completions {
    /// The shell
    #[arg(ignore_case = true)]
    shell: Shell,
}

pub fn completions(options: Completions) -> Result<()> {
    Ok(io::stdout().write_all(&script(options.shell))?)
}

pub fn unpack(Unpack { prefix }: Unpack) -> Result<()> {
    for shim in shims::ALL {
        sdk::install(&prefix.join(shims::DIRECTORY).join(shim.name), shim.content)?;
    }
    for (shell, path) in COMPLETIONS {
        sdk::install(&prefix.join(path), &script(shell))?;
    }
    for command in family(&definition()) {
        let path = prefix.join(format!("share/man/man1/{}.1", title(command)));
        sdk::install(&path, &page(command)?)?;
    }
    Ok(())
}

fn script(shell: Shell) -> Vec<u8> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "cordage", &mut script);
    script
}

/// The whole command line, with each subcommand's full name and inherited options filled in.
fn definition() -> Command {
    let mut command = Cli::command().disable_help_subcommand(true);
    command.build();
    command
}

/// A command and all that are below it.
fn family(command: &Command) -> Vec<&Command> {
    let below = command.get_subcommands().filter(|it| !it.is_hide_set()).flat_map(family);
    [command].into_iter().chain(below).collect()
}

/// As in `cordage-block-serve`.
fn title(command: &Command) -> &str {
    command.get_display_name().unwrap_or(command.get_name())
}

fn page(command: &Command) -> io::Result<Vec<u8>> {
    let source = concat!("cordage ", env!("CARGO_PKG_VERSION"));
    let man = Man::new(command.clone()).title(title(command).to_uppercase());
    let (man, mut page) = (man.date("\"\"").source(source).manual("User Commands"), Vec::new());
    man.render_title(&mut page)?;
    man.render_name_section(&mut page)?;
    man.render_synopsis_section(&mut page)?;
    man.render_description_section(&mut page)?;
    man.render_options_section(&mut page)?;
    if command.has_subcommands() {
        man.render_subcommands_section(&mut page)?;
    }
    let mut rest = Roff::new();
    if let Some(notes) = command.get_after_long_help().or(command.get_after_help()) {
        // They are laid out in columns.
        rest.control("SH", ["NOTES"]).control("nf", []);
        notes.to_string().lines().for_each(|line| _ = rest.text([roman(line)]));
        rest.control("fi", []);
    }
    rest.control("SH", ["SEE ALSO"]);
    if let Some((parent, _)) = command.get_bin_name().and_then(|name| name.rsplit_once(' ')) {
        rest.text([bold(parent.replace(' ', "-")), roman("(1).")]);
    }
    rest.text([roman("The full manual is in /usr/share/doc/cordage, and in docs in the source.")]);
    rest.to_writer(&mut page)?;
    Ok(page)
}
