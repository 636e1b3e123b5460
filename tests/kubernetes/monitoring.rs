//! The metrics, the alerts and the dashboard, with Prometheus' own programs.

use std::{
    fs::{self, File},
    process::Command,
};

use lab::{
    Attach, Config, Netns, items,
    kubernetes::{DEPLOY, Daemon, Plain},
    wait_for, wait_until,
};
use serde_json::{Value, json};

#[track_caller]
fn promtool(arguments: &[&str], set_up: impl FnOnce(&mut Command) -> &mut Command) {
    let mut command = Command::new("promtool");
    let output = set_up(command.current_dir(DEPLOY).args(arguments)).output().unwrap();
    let said = [output.stdout, output.stderr].concat();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&said));
}

#[test]
fn each_alert_fires_when_it_should_and_not_before() {
    promtool(&["test", "rules", "monitoring/alerts.test.yaml"], |command| command);
    let read = |file| fs::read_to_string(format!("{DEPLOY}/monitoring/{file}")).unwrap();
    let (alerts, tests) = (read("alerts.yaml"), read("alerts.test.yaml"));
    for alert in alerts.lines().filter_map(|line| line.trim().strip_prefix("- alert: ")) {
        assert!(tests.contains(&format!("alertname: {alert}\n")), "{alert} has no test");
    }
}

fn has_data(prometheus: &Netns, query: &str) -> bool {
    let mut curl = prometheus.command("curl");
    curl.args(["--silent", "--noproxy", "*", "127.0.0.1:9090/api/v1/query", "--data-urlencode"]);
    let answer = curl.arg(format!("query={query}")).output().unwrap().stdout;
    let answer: Value = serde_json::from_slice(&answer).unwrap_or_default();
    assert_ne!(answer["errorType"], "bad_data", "{answer}");
    items(&answer["data"]["result"]).any(|sample| sample["value"][1] != "NaN")
}

#[test]
fn the_metrics_pass_promtool_and_fill_the_dashboard() {
    let flags = vec!["--metrics-addr=0.0.0.0:7682"];
    let cluster = Plain::wire(Config { nodes: 2, flags, ..Attach::Tc.into() });
    let (lab, _controller) = (&cluster.lab, cluster.controller(&["--metrics-addr=0.0.0.0:7682"]));
    let pods = lab.pods([0, 1]);
    cluster.start_agents(&cluster.kubeconfig_for("agent"));
    cluster.add_service("web", json!({}));
    cluster.set_backends("web", &pods);
    let vip = cluster.address("web");
    cluster.wait_for_rotation(vip, &pods);
    cluster.add_service("empty", json!({}));
    let degraded =
        r#"penstock_service_degraded{namespace="default",service="empty",reason="NoEndpoints"} 1"#;
    wait_until("the Service to be named", || {
        lab.nodes[0].agent.http("GET", "/metrics").unwrap().1.contains(degraded)
    });
    let file = |name| lab.nodes[0].agent.path(name);
    let hosts = [&lab.nodes[0].netns, &lab.nodes[1].netns, &cluster.netns];
    for host in hosts {
        fs::write(file("metrics"), host.http("GET", "/metrics").unwrap().1).unwrap();
        promtool(&["check", "metrics"], |it| it.stdin(File::open(file("metrics")).unwrap()));
    }

    let targets = hosts.map(|host| format!("{}:7682", host.addresses[0]));
    let job = json!({"job_name": "penstock", "scrape_interval": "1s", "static_configs": [{"targets": targets}]});
    fs::write(file("prometheus.yaml"), json!({"scrape_configs": [job]}).to_string()).unwrap();
    let mut prometheus = lab.neighbour.command("prometheus");
    prometheus.arg("--config.file").arg(file("prometheus.yaml"));
    prometheus
        .arg("--storage.tsdb.path")
        .arg(file("series"))
        .arg("--web.listen-address=127.0.0.1:9090");
    let _prometheus = Daemon::spawn(&mut prometheus, file("prometheus.log"), 10);

    let read = |name| fs::read_to_string(format!("{DEPLOY}/monitoring/{name}")).unwrap();
    let (dashboard, alerts) = (read("dashboard.json"), read("alerts.yaml"));
    let dashboard = dashboard.replace("$instance", ".*").replace("$__rate_interval", "1m");
    let dashboard: Value = serde_json::from_str(&dashboard).unwrap();
    let targets = items(&dashboard["panels"]).flat_map(|panel| items(&panel["targets"]));
    // An alert on a metric that is not there would never fire.
    let words = alerts.split(|it: char| !it.is_alphanumeric() && it != '_');
    let queries = Vec::from_iter(targets.map(|target| target["expr"].as_str().unwrap()));
    assert_eq!(queries.len(), items(&dashboard["panels"]).count());
    for query in queries.into_iter().chain(words.filter(|word| word.starts_with("penstock_"))) {
        wait_for(&format!("data for {query}"), || {
            lab.client.connect(vip).unwrap();
            lab.client.connect_from(0, (vip, 81).into()).unwrap_err();
            has_data(&lab.neighbour, query).then_some(())
        });
    }
}
