//! The webhook, as the API server calls it.

use std::collections::BTreeSet;

use super::*;

const CONFIGURATIONS: &str = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations";
const SECRET: &str = "/api/v1/namespaces/default/secrets/penstock-webhook";

#[test]
fn it_makes_and_renews_its_certificate_without_missing_a_pod() {
    let plane = Plane::start();
    let rule = json!({"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"], "operations": ["CREATE"]});
    let mut webhook = json!({
        "name": "gates.penstock.dev", "clientConfig": {"url": "https://127.0.0.1:7683/inject"}, "rules": [rule],
        "admissionReviewVersions": ["v1"], "sideEffects": "None", "failurePolicy": "Ignore",
    });
    plane.create(CONFIGURATIONS, json!({"metadata": {"name": "penstock"}, "webhooks": [webhook]}));
    let gates = || {
        let spec = json!({"containers": [{"name": "a", "image": "a"}], "readinessGates": [{"conditionType": "example.com/own"}]});
        let pod = plane.create(
            "/api/v1/namespaces/default/pods?dryRun=All",
            json!({"metadata": {"name": "a"}, "spec": spec}),
        );
        items(&pod["spec"]["readinessGates"]).count()
    };
    assert_eq!(gates(), 1);

    // The replica that is called is not the one that leads.
    let lifetime = "--certificate-lifetime=8s";
    let _leader = plane.leader(&["--webhook-addr=127.0.0.1:7684", lifetime]);
    let standby = plane.controller(&["--webhook-addr=127.0.0.1:7683", lifetime]);
    wait_until("a pod to get the gate", || gates() == 2);
    let mut certificates = BTreeSet::new();
    wait_until("the first certificate to have expired", || {
        assert_eq!(gates(), 2, "a pod got no gate");
        certificates.insert(plane.get(SECRET).unwrap()["data"]["tls.crt"].to_string());
        certificates.len() == 4
    });

    // A replica may hear of a renewal late, so the bundle has room for the certificate before.
    let bundle = &plane.get(&format!("{CONFIGURATIONS}/penstock")).unwrap()["webhooks"][0]["clientConfig"]
        ["caBundle"];
    assert!(bundle.to_string().len() > certificates.first().unwrap().len() * 3 / 2);

    // As a tool would that applies the configuration anew.
    webhook["timeoutSeconds"] = 3.into();
    plane.patch(&format!("{CONFIGURATIONS}/penstock"), json!({"webhooks": [webhook]}));
    wait_until("the API server to trust it again", || {
        let webhook = &plane.get(&format!("{CONFIGURATIONS}/penstock")).unwrap()["webhooks"][0];
        webhook["clientConfig"]["caBundle"].is_string() && gates() == 2
    });
    standby.stop();
    assert_eq!(gates(), 1);
}
