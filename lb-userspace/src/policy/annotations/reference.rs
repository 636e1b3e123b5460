//! Writes `docs/annotations.md` from the table, and keeps it current.

use std::{collections::BTreeSet, env, fs};

use super::{
    table::{self, BETA, Handling, Key, LB, NLB, OCI, OLB, OS, Row, TABLE},
    unknown::SENSITIVE,
};

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/annotations.md");
const REGENERATE: &str = "UPDATE_DOCS=1 cargo test --workspace --exclude lb-ebpf --lib reference";

const SHORT_FORMS: [(&str, &str); 6] =
    [("OCI/", OCI), ("NLB/", NLB), ("OLB/", OLB), ("LB-", LB), ("OS/", OS), ("BETA/", BETA)];

const INTRODUCTION: &str = "\
Each load-balancer annotation is **honoured**, **ignored** with a reason, or **refused**, and
`penstock check` and `penstock status` say which. An invalid value of a key that Penstock reads is
refused; the value of an [ignored key](#ignored) is not checked. A key that none of the Service's
ports has a use for is ignored. A Service with a refusal is not served, or keeps serving its
[last good version](manifests.md#files).

Where two keys set one thing, a `penstock.dev/` key wins. Otherwise the first on this page does,
except that `NLB/` keys come last unless the Service is of type `nlb`. The loser is reported as
ignored.

- Words may be in any case. A boolean may also be `1`, `t`, `0` or `f`.
- A key that limits who can connect is refused if nothing, or `null`, follows its colon. Those are the
  keys for source ranges, security groups, node selectors, interfaces and internal addresses.
- A time has a unit, as in `500ms`, `90s` or `1h 30m`. Timeouts and affinity are cut to 40 days, and
  a cloud's timeout is raised to 100 ms.
- A pattern is an address, a CIDR, or the name of a pod, a host or a node. A name may end in `*`. An
  address matches in its own family only, so use names for a dual-stack Service.
";

const DIFFERENCES: &str = "\
Penstock sends flows and probes to the endpoints themselves, where the clouds use node ports. It
refuses an invalid value of a key that it reads, where a cloud would take its default, and reports
an unknown key that a cloud would pass over.
";

fn page() -> String {
    let mut page = format!(
        "# Annotations\n\n<!-- Generated from lb-userspace/src/policy/annotations by `{REGENERATE}` -->\n\n{INTRODUCTION}\n"
    );
    let forms = SHORT_FORMS.map(|(short, prefix)| format!("`{short}` | `{prefix}`"));
    page += &tabulate("Short form | Prefix", forms);
    for (title, rows) in TABLE {
        let heading = match rows[0].handling {
            Handling::Read(_) | Handling::Optional(_) => "Key | Values | Effect",
            Handling::Unsupported(..) => "Key | Not implemented | Accepted value",
            Handling::Ignored(_) => "Key | Reason",
        };
        page += &format!("\n## {title}\n\n{}", tabulate(heading, rows.iter().map(describe)));
    }

    page += &format!(
        "\n## Other keys\n\n\
         Any other key that is meant for a load balancer is reported, with the known key that it is close\n\
         to, if there is one. It is ignored, unless it looks as if it bears on who can connect or on what\n\
         the backend receives. These are refused unless they are blank, false, `off` or `none`:\n\n\
         - a name that contains one of `{}`;\n\
         - a name with the word `acl`, unless its `acl-status` is off;\n\
         - the value `internal` or `intranet`, or a type, scheme or network that is `inner` or `private`;\n\
         - a value that turns the PROXY protocol on, or a listener's protocol with TLS, HTTPS, HTTP/2 or\n  \
           HTTP/3 in it;\n\
         - a near miss of such a key, Penstock's or a cloud's.\n",
        SENSITIVE.join("`, `")
    );

    let rows = TABLE.iter().flat_map(|(_, rows)| *rows).filter(|row| !row.difference.is_empty());
    let differences = rows.map(|row| format!("{} | {}", names(row), row.difference));
    page + &format!(
        "\n## Differences from the clouds\n\n{DIFFERENCES}\n{}",
        tabulate("Key | Difference", differences)
    )
}

fn describe(row: &Row) -> String {
    let names = names(row);
    match row.handling {
        Handling::Read(_) | Handling::Optional(_) => {
            assert!(!row.values.is_empty() && !row.effect.is_empty(), "{names} is not described");
            format!("{names} | {} | {}", row.values, row.effect)
        }
        Handling::Unsupported(what, _) => format!("{names} | {what} | {}", row.values),
        Handling::Ignored(reason) => format!("{names} | {reason}"),
    }
}

fn names(row: &Row) -> String {
    let name = |&(prefix, name): &Key| {
        let short = SHORT_FORMS.iter().find(|&&(_, long)| long == prefix);
        format!("`{}{name}`", short.map_or(prefix, |&(short, _)| short))
    };
    row.keys.iter().map(name).collect::<Vec<_>>().join(", ")
}

fn tabulate(heading: &str, rows: impl IntoIterator<Item = String>) -> String {
    let rule = "---|".repeat(heading.split('|').count());
    let rows: String = rows.into_iter().map(|row| format!("| {row} |\n")).collect();
    format!("| {heading} |\n|{rule}\n{rows}")
}

#[test]
fn the_page_is_current() {
    if env::var_os("UPDATE_DOCS").is_some() {
        fs::write(PAGE, page()).unwrap();
    }
    let is_current = fs::read_to_string(PAGE).is_ok_and(|written| written == page());
    assert!(is_current, "docs/annotations.md is stale; run `{REGENERATE}`");
}

#[test]
fn no_key_is_listed_twice() {
    let mut seen = BTreeSet::new();
    for key in table::keys() {
        assert!(seen.insert(key.clone()), "{key}");
    }
}
