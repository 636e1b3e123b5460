//! The log: its flags, its two formats with their escaping, and its rate limit.

use std::{
    collections::BTreeMap,
    fmt,
    io::{self, IsTerminal},
    sync::{Arc, Mutex, PoisonError},
    thread,
    time::Duration,
};

use clap::{Args, ValueEnum};
use tracing::{Event, Level, Metadata, warn};
use tracing_log::NormalizeEvent;
use tracing_subscriber::{
    field::RecordFields,
    filter::{FilterExt, LevelFilter, Targets},
    fmt::{
        FmtContext, FormatEvent, FormatFields, MakeWriter,
        format::{DefaultFields, JsonFields, Writer},
    },
    layer::{Context, Filter, Layer},
    prelude::*,
    registry::Registry,
};

use crate::escape::{self, Escaped};

/// One callsite logs at most so many lines in so long.
const LINES: u64 = 100;
const PERIOD: Duration = Duration::from_secs(10);
/// The target of `--trace-packets`, which has asked for every line.
const PACKETS: &str = "packet";

#[derive(Clone, Copy, Debug, Args)]
pub struct Log {
    /// What to log: error, warn, info or debug
    #[arg(long = "log", env = "PENSTOCK_LOG", value_name = "LEVEL", default_value = "info")]
    level: Level,
    /// How to log it
    #[arg(long, env = "PENSTOCK_LOG_FORMAT", value_name = "FORMAT", default_value = "text")]
    log_format: Format,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Format {
    Text,
    Json,
}

impl Log {
    pub const DEFAULT: Self = Self { level: Level::INFO, log_format: Format::Text };

    pub fn start(self, trace_packets: bool) {
        let packets = if trace_packets { Level::DEBUG } else { Level::ERROR };
        let libraries = if self.level >= Level::DEBUG { Level::INFO } else { Level::ERROR };
        let targets = Targets::new()
            .with_default(libraries)
            .with_target("penstock", self.level)
            .with_target(PACKETS, packets)
            // It logs each failed request, which we report once.
            .with_target("kube", LevelFilter::OFF);
        let layer = self.log_format.layer(io::stderr, io::stderr().is_terminal());
        let limit = RateLimit::default();
        tracing_subscriber::registry().with(layer.with_filter(targets.and(limit.clone()))).init();
        thread::spawn(move || {
            loop {
                thread::sleep(PERIOD);
                limit.next_period();
            }
        });
    }
}

impl Format {
    fn layer(
        self,
        out: impl for<'a> MakeWriter<'a> + Send + Sync + 'static,
        in_colour: bool,
    ) -> Box<dyn Layer<Registry> + Send + Sync> {
        let layer = tracing_subscriber::fmt::layer().with_target(false).with_writer(out);
        match self {
            Self::Text => layer.with_ansi(in_colour).fmt_fields(EscapedFields).boxed(),
            Self::Json => layer.json().flatten_event(true).map_event_format(EscapedJson).boxed(),
        }
    }
}

/// The library's own fields let line breaks and bidirectional controls through.
struct EscapedFields;

impl<'a> FormatFields<'a> for EscapedFields {
    fn format_fields<R: RecordFields>(&self, mut out: Writer<'a>, fields: R) -> fmt::Result {
        let mut text = String::new();
        DefaultFields::new().format_fields(Writer::new(&mut text), fields)?;
        write!(out, "{}", Escaped(text))
    }
}

struct EscapedJson<F>(F);

impl<F: FormatEvent<Registry, JsonFields>> FormatEvent<Registry, JsonFields> for EscapedJson<F> {
    fn format_event(
        &self,
        context: &FmtContext<Registry, JsonFields>,
        mut out: Writer,
        event: &Event,
    ) -> fmt::Result {
        let mut line = String::new();
        self.0.format_event(context, Writer::new(&mut line), event)?;
        out.write_str(&escape::json(&line))
    }
}

/// How many lines each callsite has had in this period.
#[derive(Clone, Default)]
struct RateLimit(Arc<Mutex<BTreeMap<&'static str, u64>>>);

impl RateLimit {
    fn next_period(&self) {
        let counts = std::mem::take(&mut *self.0.lock().unwrap_or_else(PoisonError::into_inner));
        let suppressed: u64 = counts.values().map(|count| count.saturating_sub(LINES)).sum();
        if suppressed > 0 {
            warn!(
                "{suppressed} more lines like those above were left out; `penstock status` is complete"
            );
        }
    }
}

impl<S> Filter<S> for RateLimit {
    fn enabled(&self, _: &Metadata, _: &Context<S>) -> bool {
        true
    }

    fn event_enabled(&self, event: &Event, _: &Context<S>) -> bool {
        let callsite = event.metadata();
        // The programs' lines come by way of the `log` crate, which has one callsite for all.
        if event.normalized_metadata().is_some_and(|logged| logged.target() == PACKETS) {
            return true;
        }
        let mut counts = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let count = counts.entry(callsite.name()).or_default();
        *count += 1;
        *count <= LINES
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    const HOSTILE: &str = "a\x1b[2J\nFORGED\u{9b}\u{202e}";

    fn logged(format: Format) -> String {
        let file = tempfile::NamedTempFile::new().unwrap();
        let log = tracing_subscriber::registry().with(format.layer(file.reopen().unwrap(), false));
        tracing::subscriber::with_default(log, || warn!(field = %HOSTILE, "{HOSTILE}"));
        fs::read_to_string(file).unwrap()
    }

    #[test]
    fn an_event_is_one_line_of_plain_text_in_either_format() {
        let [text, json] = [Format::Text, Format::Json].map(logged);
        for line in [&text, &json] {
            let line = line.strip_suffix('\n').unwrap();
            assert!(line.chars().all(|c| matches!(c, ' '..='~')), "{line:?}");
        }
        assert_eq!(text.matches(r"[2J\nFORGED\u{9b}\u{202e}").count(), 2, "{text}");
        let event: serde_json::Value = serde_json::from_str(&json).unwrap();
        assert_eq!([&event["message"], &event["field"]], [HOSTILE; 2]);
    }
}
