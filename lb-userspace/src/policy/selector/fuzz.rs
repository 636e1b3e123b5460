use std::{collections::BTreeMap, sync::LazyLock};

use proptest::{
    collection::{btree_map, vec},
    prelude::*,
    sample::select,
};
use regex::Regex;

use super::NodeSelector;
use crate::fuzz::{damaged_text, quick};

/// Some look like operators.
const LABELS: &[&str] = &["a", "in", "notin", "example.com/a-b_c"];
const VALUES: &[&str] = &["", "x", "in", "5", "-7", "05", "x.y"];

static GRAMMAR: LazyLock<Regex> = LazyLock::new(|| {
    let (label, value) = ("[-_./a-zA-Z0-9]+", r"\s*[-_.a-zA-Z0-9]*\s*");
    let test = format!(
        r"\s*(==?|!=){value}|\s+(in|notin)\s*\({value}(,{value})*\)|\s*[<>]\s*[-+]?[0-9]{{1,18}}"
    );
    let term = format!(r"\s*(!\s*{label}|{label}({test})?)?\s*");
    Regex::new(&format!("^{term}(,{term})*$")).unwrap()
});

#[derive(Clone, Debug)]
struct Term {
    label: &'static str,
    operator: &'static str,
    values: Vec<&'static str>,
    bound: i64,
    gap: &'static str,
}

impl Term {
    fn text(&self) -> String {
        let Self { label, operator, values, bound, gap } = self;
        match *operator {
            "" | "!" => format!("{gap}{operator}{gap}{label}"),
            "in" | "notin" => {
                format!("{label} {operator}{gap}({})", values.join(&format!(",{gap}")))
            }
            "<" | ">" => format!("{label}{gap}{operator}{gap}{bound}"),
            _ => format!("{label}{gap}{operator}{gap}{}{gap}", values[0]),
        }
    }

    fn holds(&self, labels: &BTreeMap<&str, &str>) -> bool {
        let value = labels.get(self.label);
        let number = value.and_then(|value| value.parse::<i64>().ok());
        match self.operator {
            "" => value.is_some(),
            "!" => value.is_none(),
            "=" | "==" => value == self.values.first(),
            "!=" => value != self.values.first(),
            "in" => self.values.iter().any(|listed| Some(listed) == value),
            "notin" => self.values.iter().all(|listed| Some(listed) != value),
            "<" => number.is_some_and(|number| number < self.bound),
            _ => number.is_some_and(|number| number > self.bound),
        }
    }
}

fn terms() -> impl Strategy<Value = Vec<Term>> {
    let operator = select(&["", "!", "=", "==", "!=", "in", "notin", "<", ">"]);
    let parts =
        (select(LABELS), operator, vec(select(VALUES), 1..4), -8..8i64, select(&["", " ", "\t "]));
    let term = |(label, operator, values, bound, gap)| Term { label, operator, values, bound, gap };
    vec(parts.prop_map(term), 0..4)
}

fn text(terms: &[Term]) -> String {
    terms.iter().map(Term::text).collect::<Vec<_>>().join(",")
}

proptest! {
    #![proptest_config(quick(2_000))]

    #[test]
    fn a_selector_selects_the_nodes_of_which_every_term_holds(
        terms in terms(),
        labels in btree_map(select(LABELS), select(VALUES), 0..4),
    ) {
        let node = labels.iter().map(|(label, value)| (label.to_string(), value.to_string())).collect();
        let expected = Ok(terms.iter().all(|term| term.holds(&labels)));
        prop_assert_eq!(&NodeSelector::kubernetes(&text(&terms)).map(|it| it.matches(&node)), &expected);

        let is_repeated = |term: &Term| terms.iter().filter(|it| it.label == term.label).count() > 1;
        if !terms.iter().any(|term| is_repeated(term) || term.text().trim().ends_with('=')) {
            prop_assert_eq!(NodeSelector::openstack(&text(&terms)).map(|it| it.matches(&node)), expected);
        }
    }

    #[test]
    fn exactly_the_grammar_is_accepted(text in damaged_text(terms().prop_map(|terms| text(&terms)))) {
        prop_assert_eq!(NodeSelector::kubernetes(&text).is_ok(), GRAMMAR.is_match(&text));
        prop_assert_eq!(NodeSelector::openstack(&text).is_ok(), GRAMMAR.is_match(&text));
    }
}
