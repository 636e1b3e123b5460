//! Node selectors, in Kubernetes' grammar and in OpenStack's.

use std::{cmp::Ordering, collections::BTreeMap};

/// Which nodes take a Service's traffic from outside.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodeSelector(Vec<Requirement>);

#[derive(Clone, Debug, PartialEq, Eq)]
struct Requirement {
    label: String,
    test: Test,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Test {
    Present,
    Absent,
    In(Vec<String>),
    /// A node without the label passes too.
    NotIn(Vec<String>),
    Compares(Ordering, i64),
}

impl NodeSelector {
    pub fn selects_all(&self) -> bool {
        self.0.is_empty()
    }

    pub fn matches(&self, labels: &BTreeMap<String, String>) -> bool {
        self.0.iter().all(|Requirement { label, test }| test.passes(labels.get(label)))
    }

    pub(super) fn kubernetes(text: &str) -> Result<Self, String> {
        terms(text).map(Requirement::parse).collect::<Result<_, _>>().map(Self)
    }

    pub(super) fn label(label: &str, value: &str) -> Result<Self, String> {
        if !value.chars().all(is_word) {
            return Err(format!(
                "{value:?} is not a label's value; write the one that the nodes have for {label}"
            ));
        }
        Ok(Self(vec![Requirement { label: label.into(), test: Test::In(vec![value.into()]) }]))
    }

    /// There `a=` asks only that the label exist, and of two values for one label the last counts.
    /// Any other operator would select no node, which nobody means, so it is read as Kubernetes'.
    pub(super) fn openstack(text: &str) -> Result<Self, String> {
        let (mut pairs, mut others) = (BTreeMap::new(), Vec::new());
        for term in terms(text) {
            let Requirement { label, test } = Requirement::parse(term)?;
            match test {
                Test::In(_) if term.ends_with('=') => drop(pairs.insert(label, Test::Present)),
                Test::In(_) if term.contains('=') => drop(pairs.insert(label, test)),
                Test::Present => drop(pairs.insert(label, test)),
                _ => others.push(Requirement { label, test }),
            }
        }
        let pairs = pairs.into_iter().map(|(label, test)| Requirement { label, test });
        Ok(Self(pairs.chain(others).collect()))
    }
}

/// Splits at the commas that are not in brackets.
fn terms(text: &str) -> impl Iterator<Item = &str> {
    let mut in_brackets = false;
    let ends_a_term = move |c| {
        in_brackets = c == '(' || (in_brackets && c != ')');
        c == ',' && !in_brackets
    };
    text.split(ends_a_term).map(str::trim).filter(|term| !term.is_empty())
}

impl Requirement {
    fn parse(term: &str) -> Result<Self, String> {
        let body = term.strip_prefix('!').map_or(term, str::trim_start);
        let end = body.find(|c| !is_word(c) && c != '/').unwrap_or(body.len());
        let (label, rest) = body.split_at(end);
        let test = if term.starts_with('!') {
            rest.is_empty().then_some(Test::Absent)
        } else {
            Test::parse(rest.trim_start())
        };
        match test {
            Some(test) if !label.is_empty() => Ok(Self { label: label.into(), test }),
            _ => Err(format!(
                "{term:?} is not a label selector; write a, !a, a=b, a!=b, a in (b,c), a notin (b,c), a>1 or a<9, with commas between"
            )),
        }
    }
}

impl Test {
    /// `text` is what follows the label.
    fn parse(text: &str) -> Option<Self> {
        let value = |text: &str| text.trim().chars().all(is_word).then(|| text.trim().to_owned());
        let set = |text: &str| {
            let values = text.trim().strip_prefix('(')?.strip_suffix(')')?;
            values.split(',').map(value).collect::<Option<_>>()
        };
        let operators = ["==", "=", "!=", "in", "notin", ">", "<"];
        let split = |operator| Some((operator, text.strip_prefix(operator)?));
        Some(match operators.into_iter().find_map(split) {
            Some(("==" | "=", rest)) => Self::In(vec![value(rest)?]),
            Some(("!=", rest)) => Self::NotIn(vec![value(rest)?]),
            Some(("in", rest)) => Self::In(set(rest)?),
            Some(("notin", rest)) => Self::NotIn(set(rest)?),
            Some((">", rest)) => Self::Compares(Ordering::Greater, rest.trim().parse().ok()?),
            Some(("<", rest)) => Self::Compares(Ordering::Less, rest.trim().parse().ok()?),
            _ => text.is_empty().then_some(Self::Present)?,
        })
    }

    fn passes(&self, value: Option<&String>) -> bool {
        let number = || value?.parse::<i64>().ok();
        match self {
            Self::Present => value.is_some(),
            Self::Absent => value.is_none(),
            Self::In(values) => value.is_some_and(|value| values.contains(value)),
            Self::NotIn(values) => value.is_none_or(|value| !values.contains(value)),
            Self::Compares(order, bound) => number().is_some_and(|it| it.cmp(bound) == *order),
        }
    }
}

fn is_word(c: char) -> bool {
    c.is_ascii_alphanumeric() || "-_.".contains(c)
}

#[cfg(test)]
mod fuzz;

#[cfg(test)]
mod tests {
    use super::*;

    /// The nodes that it selects, each named for its label `a`: `_` is empty, and `-` is missing.
    fn selected(selector: Result<NodeSelector, String>) -> String {
        let selector = selector.unwrap();
        let labels = |node| match node {
            '-' => BTreeMap::new(),
            '_' => [("a".into(), String::new())].into(),
            _ => [("a".into(), node.into()), ("example.com/b".into(), "c".into())].into(),
        };
        "xy5_-".chars().filter(|&node| selector.matches(&labels(node))).collect()
    }

    #[test]
    fn the_grammars_differ_only_in_empty_and_repeated_values() {
        for (text, kubernetes, openstack) in [
            ("", "xy5_-", "xy5_-"),
            ("a", "xy5_", "xy5_"),
            ("!a", "-", "-"),
            ("a=x , example.com/b=c", "x", "x"),
            ("a = x", "x", "x"),
            ("a==x", "x", "x"),
            ("a!=x", "y5_-", "y5_-"),
            ("a in (x, y),a!=y", "x", "x"),
            ("a notin(x,y)", "5_-", "5_-"),
            ("a>4,a<6", "5", "5"),
            ("a>5", "", ""),
            ("a=", "_", "xy5_"),
            ("a=x,a=y", "", "y"),
        ] {
            assert_eq!(selected(NodeSelector::kubernetes(text)), kubernetes, "{text}");
            assert_eq!(selected(NodeSelector::openstack(text)), openstack, "{text}");
        }
    }

    #[test]
    fn what_neither_grammar_has_is_an_error() {
        for text in ["=x", "!", "!a=x", "a in x", "a in (x", "a>x", "a b", "a=x y", "a: x", "é"] {
            assert!(NodeSelector::kubernetes(text).is_err(), "{text}");
            assert!(NodeSelector::openstack(text).is_err(), "{text}");
        }
    }
}
