//! Keeps text from manifests, peers and backends from acting on the terminal or the log that shows it.

use std::fmt::{self, Display, Formatter, Write};

use serde_json::Value;

/// Shows a value on one line, with each control character spelt out, as in `\n` or `\u{1b}`.
///
/// Backslashes stay as they are, so escaping twice changes nothing.
pub struct Escaped<T>(pub T);

impl<T: Display> Display for Escaped<T> {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        self.0.to_string().chars().try_for_each(|c| match is_control(c) {
            true => c.escape_default().fmt(out),
            false => out.write_char(c),
        })
    }
}

/// Escapes every string in a document that is about to be shown as text.
pub fn strings(value: Value) -> Value {
    let escaped = |text: String| Escaped(text).to_string();
    match value {
        Value::String(text) => escaped(text).into(),
        Value::Array(items) => items.into_iter().map(strings).collect(),
        Value::Object(fields) => {
            fields.into_iter().map(|(name, value)| (escaped(name), strings(value))).collect()
        }
        other => other,
    }
}

/// The same JSON, with `\u` escapes for the controls that a serialiser may leave in its strings.
pub fn json(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        // JSON has those below the space only between its tokens.
        if c > ' ' && is_control(c) {
            let _ = write!(escaped, "\\u{:04x}", u32::from(c));
        } else {
            escaped.push(c);
        }
    }
    escaped
}

/// C0, DEL and C1, the separators of lines and paragraphs, and Unicode's `Bidi_Control`.
fn is_control(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{2028}' | '\u{2029}')
        || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const HOSTILE: &str = "é\\\x1b[2J\n\t\r\x7f\u{9b}\u{2028}\u{202e}\u{2066}";
    const SHOWN: &str = r"é\\u{1b}[2J\n\t\r\u{7f}\u{9b}\u{2028}\u{202e}\u{2066}";

    #[test]
    fn controls_are_spelt_out_once() {
        assert_eq!(Escaped(HOSTILE).to_string(), SHOWN);
        assert_eq!(Escaped(Escaped(HOSTILE)).to_string(), SHOWN);
        assert_eq!(strings(json!({HOSTILE: [HOSTILE, 1]})), json!({SHOWN: [SHOWN, 1]}));
    }

    #[test]
    fn json_keeps_its_value_and_its_layout() {
        let value = json!([HOSTILE]);
        let text = json(&format!("{value:#}"));
        let string = r#""é\\\u001b[2J\n\t\r\u007f\u009b\u2028\u202e\u2066""#;
        assert_eq!(text, format!("[\n  {string}\n]"));
        assert_eq!(serde_json::from_str::<Value>(&text).unwrap(), value);
    }
}
