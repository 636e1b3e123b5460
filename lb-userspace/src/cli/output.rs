//! How commands print: as JSON, or as text whose tabs make columns, in colour on a terminal.
//!
//! No control character gets out but tabs, line breaks and the styles here. A value that may hold
//! those goes through [`Escaped`] on its way into a line; [`paint`] and [`complain`] see to that.

use std::{
    fmt::Display,
    io::{self, Write},
};

use anstyle::{AnsiColor, Style};
use anyhow::Result;
use clap::{Args, ValueEnum};
use itertools::Itertools;
use serde::Serialize;
use tabwriter::TabWriter;

use crate::escape::{self, Escaped};

pub const GOOD: Style = AnsiColor::Green.on_default();
pub const WARNING: Style = AnsiColor::Yellow.on_default();
pub const BAD: Style = AnsiColor::Red.on_default().bold();
pub const HEADING: Style = Style::new().bold();
const RESET: &str = "\x1b[0m";

#[derive(Args)]
pub struct Output {
    /// How to print the result
    #[arg(long, short, env = "PENSTOCK_OUTPUT", value_name = "FORMAT", default_value = "text")]
    pub output: Format,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Format {
    Text,
    Json,
}

impl Format {
    /// Prints a command's result, which is `json` for a script and `text` for a person.
    pub fn print(self, json: &impl Serialize, text: &str) -> Result<()> {
        let _ = match self {
            Self::Json => print_json(&(serde_json::to_string_pretty(json)? + "\n")),
            Self::Text => print(text),
        };
        Ok(())
    }
}

pub fn paint(style: Style, text: impl Display) -> String {
    format!("{style}{}{style:#}", Escaped(text))
}

/// A line of a table's column names.
pub fn heading(names: &str) -> String {
    names.split('\t').map(|name| paint(HEADING, name)).join("\t")
}

/// A value as its JSON spells it.
pub fn json_name(value: impl Serialize) -> String {
    serde_json::to_value(value).unwrap_or_default().as_str().unwrap_or_default().into()
}

/// Lines that follow each other share their columns. It fails when the reader has gone, as `head` does.
pub fn print(text: &str) -> io::Result<()> {
    let mut table = TabWriter::new(Vec::new()).minwidth(0).ansi(true);
    table.write_all(escape_all_but_layout(text).as_bytes())?;
    let aligned = table.into_inner().map_err(io::Error::other)?;
    anstream::stdout().write_all(&aligned)
}

fn escape_all_but_layout(text: &str) -> String {
    let styles = [GOOD, WARNING, BAD, HEADING].map(|style| style.to_string());
    let layout = ["\n", "\t", RESET].into_iter().chain(styles.iter().map(String::as_str));
    let (mut escaped, mut rest) = (String::new(), text);
    while let Some(at) = rest.find(['\n', '\t', '\x1b']) {
        let kept = layout.clone().find(|part| rest[at..].starts_with(part));
        let end = if kept.is_some() { at } else { at + 1 };
        let kept = kept.unwrap_or_default();
        escaped += &format!("{}{kept}", Escaped(&rest[..end]));
        rest = &rest[end + kept.len()..];
    }
    escaped + &Escaped(rest).to_string()
}

/// Penstock's own text, with its tabs as they are.
pub fn print_raw(bytes: impl AsRef<[u8]>) -> io::Result<()> {
    io::stdout().write_all(bytes.as_ref())
}

/// JSON that is serialised already, whole or in part.
pub fn print_json(json: &str) -> io::Result<()> {
    print_raw(escape::json(json))
}

pub fn complain<T>(problem: impl Display, result: T) -> T {
    let _ = writeln!(io::stderr(), "penstock: {}", Escaped(problem));
    result
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_tabs_line_breaks_and_our_styles_get_out() {
        let ours = format!("{}\t{}\n", heading("A\tB"), paint(BAD, "é"));
        assert_eq!(
            escape_all_but_layout(&format!("\r{ours}\x1b[2J{ours}\u{202e}\x1b")),
            format!(r"\r{ours}\u{{1b}}[2J{ours}\u{{202e}}\u{{1b}}")
        );
        assert_eq!(paint(GOOD, "a\nb"), "\x1b[32ma\\nb\x1b[0m");
    }
}
