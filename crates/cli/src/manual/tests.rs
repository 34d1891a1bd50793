//! Keeps the README and the pages in `docs/` in step with the command line.

use clap::Parser;
use cordage_testkit::repository;

use super::*;

/// Each page's name and text.
fn pages() -> Vec<(String, String)> {
    let docs = repository().join("docs").read_dir().unwrap().map(|entry| entry.unwrap().path());
    let paths = docs.filter(|path| path.extension().is_some_and(|it| it == "md"));
    let read = |path: PathBuf| (path.display().to_string(), std::fs::read_to_string(path).unwrap());
    paths.chain([repository().join("README.md")]).map(read).collect()
}

/// The commands in a page's shell examples, and the spans of code in its prose.
fn quotations(page: &str) -> (Vec<String>, Vec<String>) {
    let (mut examples, mut spans) = (Vec::new(), Vec::new());
    for (index, part) in page.replace("\\\n", " ").split("```").enumerate() {
        let (language, body) = part.split_once('\n').unwrap_or_default();
        let lines = body.lines();
        match (index % 2, language) {
            (0, _) => {
                spans.extend(part.split('`').skip(1).step_by(2).map(String::from));
                let indented = lines.filter_map(|line| line.strip_prefix("    "));
                examples.extend(indented.map(|line| line.trim_start_matches("$ ").into()));
            }
            (_, "sh") => examples.extend(lines.map(String::from)),
            (_, "console") => examples
                .extend(lines.filter_map(|it| {
                    Some(it.strip_prefix("$ ").or(it.strip_prefix("# "))?.into())
                })),
            _ => {}
        }
    }
    (examples, spans)
}

/// A simple command's words, as a shell would split them, up to whatever ends it.
fn words(line: &str) -> Vec<String> {
    let (mut words, mut word, mut quote) = (Vec::new(), String::new(), None);
    for letter in line.chars() {
        match (quote, letter) {
            (None, '\'' | '"') => quote = Some(letter),
            (Some(open), _) if open == letter => quote = None,
            (None, '&' | '|' | ';' | '>' | '<' | '#') => break,
            (None, ' ') => words.push(std::mem::take(&mut word)),
            _ => word.push(letter),
        }
    }
    words.into_iter().chain([word]).filter(|word| !word.is_empty()).collect()
}

fn flags(text: &str) -> impl Iterator<Item = &str> {
    let words = text.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '-');
    words
        .filter_map(|word| word.strip_prefix("--"))
        .filter(|flag| flag.starts_with(char::is_alphabetic))
}

fn has_flag(command: &Command, flag: &str) -> bool {
    let mut arguments = family(command).into_iter().flat_map(Command::get_arguments);
    arguments.any(|it| {
        it.get_long() == Some(flag) || it.get_all_aliases().is_some_and(|it| it.contains(&flag))
    })
}

/// What a mention such as `cordage fault [--tenant NAME] add\|list` names that does not exist.
fn mistake(root: &Command, mention: &str) -> Option<String> {
    let own = mention.strip_prefix("cordage ")?.split(" -- ").next()?;
    let mut command = root;
    for word in own.split_whitespace() {
        let names: Vec<_> = word.split("\\|").collect();
        let is_name = |name: &&str| {
            name.starts_with(char::is_lowercase)
                && name.chars().all(|it| it.is_lowercase() || it == '-')
        };
        if !command.has_subcommands() || !names.iter().all(is_name) {
            break;
        }
        if let Some(unknown) = names.iter().find(|name| command.find_subcommand(name).is_none()) {
            return Some(format!("there is no subcommand {unknown}"));
        }
        let [name] = names[..] else { break };
        command = command.find_subcommand(name)?;
    }
    flags(own).find(|flag| !has_flag(command, flag)).map(|flag| format!("there is no --{flag}"))
}

#[test]
fn every_example_parses_and_every_mention_exists() {
    let (root, mut mistakes, mut parsed) = (definition(), Vec::new(), 0);
    for (name, page) in pages() {
        let (examples, spans) = quotations(&page);
        for example in examples.iter().filter(|it| it.starts_with("cordage ")) {
            parsed += 1;
            // Some show a mistake, with the error that follows.
            let is_shown =
                |error: &clap::Error| page.contains(error.to_string().lines().next().unwrap());
            let error = Cli::try_parse_from(words(example))
                .err()
                .filter(|it| it.use_stderr() && !is_shown(it));
            mistakes.extend(error.map(|error| format!("{name}: {example}: {error}")));
        }
        let wrong = |span: &String| Some(format!("{name}: {span}: {}", mistake(&root, span)?));
        mistakes.extend(spans.iter().filter_map(wrong));
        if name.ends_with("/cli.md") {
            let lone =
                spans.iter().filter(|span| span.starts_with("--") && *span != "--features gate");
            let unknown = lone.flat_map(|span| flags(span)).filter(|flag| !has_flag(&root, flag));
            mistakes.extend(unknown.map(|flag| format!("{name}: there is no --{flag}")));
        }
    }
    assert!(parsed > 40 && mistakes.is_empty(), "{parsed} examples:\n{}", mistakes.join("\n"));
}

#[test]
fn a_wrong_mention_is_found() {
    let root = definition();
    assert_eq!(mistake(&root, r"cordage sched run\|agent [--fabric DIR] -- ls --all"), None);
    for wrong in ["cordage stat", r"cordage tier run\|borrow", "cordage status [--listen PORT]"] {
        assert!(mistake(&root, wrong).is_some(), "{wrong}");
    }
}

#[test]
fn every_subcommand_and_flag_has_help_and_is_in_the_manual() {
    let (root, pages) = (definition(), pages());
    let reference = &pages.iter().find(|(name, _)| name.ends_with("/cli.md")).unwrap().1;
    let unlisted = root.get_subcommands().filter(|it| !it.is_hide_set()).map(Command::get_name);
    let unlisted = unlisted.filter(|name| !reference.contains(&format!("| [`cordage {name}")));
    let mut missing: Vec<_> = unlisted.map(|name| format!("cli.md's table lacks {name}")).collect();
    for command in family(&root) {
        // A page that speaks of a subcommand's flag names that subcommand's family too.
        let topic = title(command).split('-').take(2).collect::<Vec<_>>().join(" ");
        let about: Vec<_> = pages.iter().filter(|(_, page)| page.contains(&topic)).collect();
        missing.extend(
            command.get_about().is_none().then(|| format!("{} has no help", title(command))),
        );
        for argument in command.get_arguments().filter(|it| !it.is_hide_set()) {
            let name = format!("{} {}", title(command), argument.get_id());
            missing.extend(argument.get_help().is_none().then(|| format!("{name} has no help")));
            let flag = argument.get_long().filter(|flag| !["help", "version"].contains(flag));
            let is_absent = |flag| !about.iter().any(|(_, page)| flags(page).any(|it| it == flag));
            missing.extend(flag.is_some_and(is_absent).then(|| format!("{name} is in no page")));
        }
    }
    assert!(missing.is_empty(), "{}", missing.join("\n"));
}
