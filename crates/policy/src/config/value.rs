//! TOML values that know their key and their line, and the errors that they give.

use std::fmt;
use std::path::PathBuf;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

/// What is wrong with a config. It holds no control characters.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ConfigError {
    /// The line, counted from one.
    pub line: usize,
    /// The cause and, where there is one, the fix.
    pub message: String,
}

impl ConfigError {
    pub(super) fn at(text: &str, offset: usize, message: &str) -> Self {
        let line = 1 + text.bytes().take(offset).filter(|byte| *byte == b'\n').count();
        let mut safe = String::new();
        for character in message.chars() {
            match is_unprintable(character) {
                true => safe.extend(character.escape_default()),
                false => safe.push(character),
            }
        }
        Self { line, message: safe }
    }
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "line {}: {}", self.line, self.message)
    }
}

impl std::error::Error for ConfigError {}

pub(super) type Result<T> = std::result::Result<T, ConfigError>;

/// Whether a terminal would act on the character, or not show it.
fn is_unprintable(character: char) -> bool {
    character.is_control()
        || matches!(character, '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}')
        || matches!(character, '\u{61c}' | '\u{2060}'..='\u{2069}' | '\u{feff}')
}

/// Someone's text, made short and harmless for a message.
pub(crate) fn quote(text: &str) -> String {
    match text.char_indices().nth(80) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}

#[derive(Clone, Copy)]
pub(super) struct Value<'a> {
    text: &'a str,
    pub(super) key: &'a str,
    offset: usize,
    pub(super) inner: &'a DeValue<'a>,
}

/// Parses TOML's syntax.
pub(super) fn document(text: &str) -> Result<Spanned<DeValue<'_>>> {
    let table = DeTable::parse(text).map_err(|error| {
        let offset = error.span().map_or(0, |span| span.start);
        let line = ConfigError::at(text, offset, "").line;
        let excerpt = quote(text.lines().nth(line - 1).unwrap_or("").trim());
        ConfigError::at(text, offset, &format!("{}, in {excerpt}", error.message()))
    })?;
    Ok(Spanned::new(0..0, DeValue::Table(table.into_inner())))
}

impl<'a> Value<'a> {
    pub(super) fn new(text: &'a str, key: &'a str, value: &'a Spanned<DeValue<'a>>) -> Self {
        Self { text, key, offset: value.span().start, inner: value.get_ref() }
    }

    pub(super) fn error(self, message: impl AsRef<str>) -> ConfigError {
        ConfigError::at(self.text, self.offset, message.as_ref())
    }

    pub(super) fn line(self) -> usize {
        self.error("").line
    }

    pub(super) fn expected(self, what: &str) -> ConfigError {
        let found = match self.inner {
            DeValue::String(text) => quote(text),
            DeValue::Integer(number) => quote(&number.to_string()).replace('"', ""),
            other => format!("a TOML {}", other.type_str()),
        };
        self.error(format!("{} must be {what}, not {found}", quote(self.key)))
    }

    /// A table's values, in the file's order.
    pub(super) fn entries(self) -> Result<Vec<Self>> {
        let DeValue::Table(table) = self.inner else { return Err(self.expected("a table")) };
        let entry = |(key, value): (&'a Spanned<_>, _)| Self {
            offset: key.span().start,
            ..Self::new(self.text, AsRef::<str>::as_ref(key.get_ref()), value)
        };
        let mut entries: Vec<_> = table.iter().map(entry).collect();
        entries.sort_by_key(|entry| entry.offset);
        Ok(entries)
    }

    /// The values of a table that may have only these keys.
    pub(super) fn fields<const N: usize>(
        self,
        place: &str,
        keys: [&str; N],
    ) -> Result<[Option<Self>; N]> {
        let mut fields = [None; N];
        for entry in self.entries()? {
            let Some(index) = keys.iter().position(|key| *key == entry.key) else {
                let (key, keys) = (quote(entry.key), keys.join(", "));
                return Err(entry.error(format!("unknown key {key} {place}; the keys are {keys}")));
            };
            fields[index] = Some(entry);
        }
        Ok(fields)
    }

    /// An array's items. Anything else is a list of one.
    pub(super) fn items(self) -> Vec<Self> {
        match self.inner {
            DeValue::Array(items) => {
                items.iter().map(|item| Self::new(self.text, self.key, item)).collect()
            }
            _ => vec![self],
        }
    }

    pub(super) fn string(self, what: &str) -> Result<&'a str> {
        match self.inner {
            DeValue::String(text) if text.chars().any(is_unprintable) => {
                Err(self.expected("free of control characters"))
            }
            DeValue::String(text) if !text.trim().is_empty() => Ok(text.trim()),
            _ => Err(self.expected(what)),
        }
    }

    /// A whole number, in quotes or not.
    pub(super) fn whole(self) -> Option<u64> {
        match self.inner {
            DeValue::Integer(number) => u64::from_str_radix(number.as_str(), number.radix()).ok(),
            DeValue::String(text) => text.trim().parse().ok(),
            _ => None,
        }
    }

    pub(super) fn between(self, least: u64, most: u64) -> Result<u64> {
        let number = self.whole().filter(|number| (least..=most).contains(number));
        number.ok_or_else(|| self.expected(&format!("a whole number from {least} to {most}")))
    }

    /// A number with a unit, which `read` understands.
    pub(super) fn quantity(
        self,
        read: fn(&str) -> std::result::Result<u64, String>,
    ) -> Result<u64> {
        let text = match (self.whole(), self.inner) {
            (Some(number), _) => number.to_string(),
            (_, DeValue::Integer(number)) => number.to_string(),
            (_, DeValue::Float(number)) => number.to_string(),
            _ => self.string("a number with its unit, in quotes")?.to_owned(),
        };
        read(&text).map_err(|why| self.error(format!("{} = {} {why}", self.key, quote(&text))))
    }

    /// One of some words, in any letter case.
    pub(super) fn word<T: Copy>(self, choices: &[(&str, T)]) -> Result<T> {
        let words: Vec<_> = choices.iter().map(|(word, _)| *word).collect();
        let what = format!("one of {}", words.join(", "));
        let text = self.string(&what)?;
        let choice = choices.iter().find(|(word, _)| word.eq_ignore_ascii_case(text));
        choice.map(|(_, choice)| *choice).ok_or_else(|| self.expected(&what))
    }

    pub(super) fn path(self) -> Result<PathBuf> {
        let what = "an absolute path";
        let path = PathBuf::from(self.string(what)?);
        if path.is_absolute() { Ok(path) } else { Err(self.expected(what)) }
    }
}
