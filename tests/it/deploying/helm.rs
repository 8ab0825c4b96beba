//! The chart, rendered by real Helm. Penstock is started on what it renders.

use std::collections::BTreeSet;
use std::process::Command;

use serde::Deserialize;
use serde_json::{Value, json};

use super::shipped;
use crate::harness::{Folder, Gateway, Output, Upstream, assert_mentions, eventually, penstock, run};

const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/helm/penstock");

async fn helm(arguments: &[&str], values: &str) -> Output {
    let folder = Folder::with("values.yaml", values);
    run(Command::new("helm").args(arguments).args([CHART, "--values", "values.yaml"]).current_dir(folder.root())).await
}

struct Release(Vec<Value>);

impl Release {
    async fn of(values: &str) -> Self {
        helm(&["lint", "--strict"], values).await.success();
        let rendered = helm(&["template", "test"], values).await;
        Self(serde_yaml::Deserializer::from_str(rendered.success()).map(|it| Value::deserialize(it).unwrap()).collect())
    }

    fn names(&self, kind: &str) -> Vec<&str> {
        self.0.iter().filter(|it| it["kind"] == kind).map(|it| it["metadata"]["name"].as_str().unwrap()).collect()
    }

    /// The Deployment or the StatefulSet.
    fn gateways(&self) -> &Value {
        self.0.iter().find(|object| object["apiVersion"] == "apps/v1").unwrap()
    }

    fn pod(&self) -> &Value {
        &self.gateways()["spec"]["template"]
    }

    fn variable(&self, name: &str) -> &Value {
        self.container()["env"].as_array().into_iter().flatten().find(|it| it["name"] == name).unwrap_or(&Value::Null)
    }

    /// The claim or the volume that is mounted where `data` is.
    fn data_volume(&self) -> &Value {
        let data = &self.variable("PENSTOCK_DATA")["value"];
        let name = &list(&self.container()["volumeMounts"]).find(|mount| mount["mountPath"] == *data).unwrap()["name"];
        let claim = &self.gateways()["spec"]["volumeClaimTemplates"][0];
        let volume = list(&self.pod()["spec"]["volumes"]).find(|volume| volume["name"] == *name);
        assert_ne!(claim["metadata"]["name"] == *name, volume.is_some());
        volume.unwrap_or(claim)
    }

    fn config(&self) -> Value {
        serde_yaml::from_str(self.0.iter().find_map(|it| it["data"]["penstock.yaml"].as_str()).unwrap()).unwrap()
    }

    fn container(&self) -> &Value {
        &self.pod()["spec"]["containers"][0]
    }

    /// Writes the ConfigMaps where the pod mounts them, and checks that each address has its container port.
    fn mount(&self, root: &Folder) {
        for mount in list(&self.container()["volumeMounts"]).filter(|mount| mount["readOnly"] == true) {
            let volume = list(&self.pod()["spec"]["volumes"]).find(|volume| volume["name"] == mount["name"]).unwrap();
            let map = self
                .0
                .iter()
                .find(|it| it["kind"] == "ConfigMap" && it["metadata"]["name"] == volume["configMap"]["name"]);
            for (name, contents) in map.into_iter().flat_map(|map| map["data"].as_object().unwrap()) {
                let mut contents = contents.as_str().unwrap().to_owned();
                for port in list(&self.container()["ports"]).filter(|_| name == "penstock.yaml") {
                    let address = format!("0.0.0.0:{}", port["containerPort"]);
                    assert!(contents.contains(&address), "nothing listens on {port}");
                    contents = contents.replace(&address, "127.0.0.1:0");
                }
                root.write(&format!(".{}/{name}", mount["mountPath"].as_str().unwrap()), contents);
            }
        }
    }

    async fn start(&self) -> Gateway {
        self.start_in(Folder::new()).await
    }

    async fn start_in(&self, root: Folder) -> Gateway {
        self.mount(&root);
        let data = format!(".{}", self.variable("PENSTOCK_DATA")["value"].as_str().unwrap());
        let arguments = list(&self.container()["args"]).map(|word| word.as_str().unwrap().replace("=/", "="));
        let gateway = Gateway::spawn(penstock([]).args(arguments).env("PENSTOCK_DATA", data), root).await;
        for probe in ["startupProbe", "readinessProbe", "livenessProbe"].map(|name| &self.container()[name]["httpGet"])
        {
            assert_eq!(
                (gateway.admin.get(probe["path"].as_str().unwrap()).await.status, &probe["port"]),
                (200, &json!("admin"))
            );
        }
        gateway
    }
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().unwrap().iter()
}

async fn is_allowed(gateway: &Gateway, question: Value) -> bool {
    gateway.decisions.request("POST", "/v1/check").body(question.to_string()).await.json()["allowed"] == true
}

#[tokio::test]
async fn both_doors_run_and_an_upgrade_of_the_rules_applies_in_place() {
    let upstream = Upstream::echo();
    let values = |limit| {
        let config = json!({"upstreams": [{"name": "api", "servers": [upstream.url()]}], "decisions": {"callers": ["127.0.0.1"]}});
        json!({"decisions": {"enabled": true}, "config": config, "rules": [{"name": "a", "limit": limit}]}).to_string()
    };
    let (first, second) = (Release::of(&values("2/day")).await, Release::of(&values("9/day")).await);
    assert_eq!(first.names("Service"), ["test-penstock", "test-penstock-decisions"]);
    let gateway = first.start().await;
    assert!(is_allowed(&gateway, json!({"request": {"method": "GET", "url": "http://a/", "ip": "127.0.0.1"}})).await);
    assert_eq!(gateway.passes("/", 3).await, 1);

    assert_eq!(first.pod(), second.pod());
    second.mount(&gateway.folder);
    eventually("the new limit applies", async || gateway.get("/").await.number("x-ratelimit-limit") == 9).await;
}

#[tokio::test]
async fn the_decision_service_runs_alone() {
    let mail = "domain: mail\ndescriptors: [{key: to, rate_limit: {unit: day, requests_per_unit: 0}}]\n";
    let values = json!({
        "proxy": {"enabled": false}, "decisions": {"enabled": true},
        "config": {"decisions": {"callers": ["127.0.0.1"]}}, "rules": [], "ruleFiles": {"mail.yaml": mail},
    });
    let release = Release::of(&values.to_string()).await;
    assert_eq!(release.names("Service"), ["test-penstock-decisions"]);
    let gateway = release.start().await;
    assert_eq!(gateway.proxy.address.port(), 0);
    assert!(!is_allowed(&gateway, json!({"domain": "mail", "descriptors": {"to": "a"}})).await);
}

#[tokio::test]
async fn the_manuals_values_render_the_optional_objects_and_a_locked_down_pod() {
    let manual = shipped("docs/deploying.md");
    let values = manual.split("```yaml values\n").nth(1).unwrap().split("```").next().unwrap();
    let extras = "serviceMonitor: {enabled: true}\npodDisruptionBudget: {enabled: true}\nautoscaling: {enabled: true}";
    let release = Release::of(&format!("{values}{extras}")).await;
    for kind in ["ServiceMonitor", "PodDisruptionBudget", "HorizontalPodAutoscaler"] {
        assert_eq!(release.names(kind), ["test-penstock"]);
    }
    assert_eq!(release.container()["envFrom"], json!([{"secretRef": {"name": "penstock"}}]));
    assert_eq!(release.container()["securityContext"]["readOnlyRootFilesystem"], true);
    assert_eq!(release.pod()["spec"]["securityContext"]["runAsNonRoot"], true);
    let root = Folder::new();
    release.mount(&root);
    root.penstock(["check", "--config", "etc/penstock/config/penstock.yaml"]).await.success();
}

#[tokio::test]
async fn values_that_could_not_serve_are_refused() {
    for (values, problem) in [
        ("{}", "needs config.upstreams"),
        ("proxy: {enabled: false}", "enable proxy, decisions or both"),
        ("{proxy: {enabled: false}, decisions: {enabled: true}}", "needs config.decisions.callers"),
        ("replicaCount: 3", "replicaCount"),
        ("ruleFiles: {a.yaml: {rules: []}}", "string"),
        ("{config: {upstreams: [a], prices: {models: {a-b*: {}, a*: {}}}}}", "a* would hide a-b*"),
        ("{config: {upstreams: [a]}, rules: [{cost: {tokens_by_model: {b: 1, a: 2}}}]}", "Helm sorts keys"),
    ] {
        assert_mentions(helm(&["template", "test"], values).await.failure(), &[problem]);
    }
}

/// The start of values that can serve. More fields of `config` may follow.
const SERVING: &str = "config:\n  upstreams: [{name: api, servers: ['http://127.0.0.1:1']}]\n";

async fn assert_refused(cases: &[(&str, &str)]) {
    for (values, problem) in cases {
        assert_mentions(helm(&["template", "test"], &format!("{SERVING}{values}")).await.failure(), &[problem]);
    }
}

#[tokio::test]
async fn no_value_is_dropped_silently() {
    assert_refused(&[
        ("proxy: {service: {externalTraficPolicy: Local}}", "externalTraficPolicy"),
        ("proxy: {enabled: 'false'}", "boolean"),
        ("decisions: {service: {type: LoadBalancer}}", "ClusterIP"),
        ("image: {digest: a}", "digest"),
        ("autoscaling: {behavior: {}}", "behavior"),
        ("podDisruptionBudget: {minAvailable: 1}", "minAvailable"),
        ("serviceMonitor: {namespace: a}", "namespace"),
        ("  listen: 0.0.0.0:80", "the chart sets config.listen"),
        ("  admin: {listen: 0.0.0.0:80}", "the chart sets config.admin.listen"),
        ("  rules: mine", "the chart sets config.rules"),
        ("  decisions: {callers: [10.0.0.0/8]}", "set decisions.enabled"),
        ("proxy: {enabled: false}\ndecisions: {enabled: true}", "config.upstreams has no use"),
        ("rulesConfigMap: mine\nrules: [{name: a}]", "rulesConfigMap replaces"),
        ("rulesConfigMap: mine\nruleFiles: {a.yaml: a}", "rulesConfigMap replaces"),
        ("ruleFiles: {rules.yaml: a}", "would not be read"),
        ("ruleFiles: {mail.json: a}", "would not be read"),
    ])
    .await;
    assert_eq!(Release::of(&format!("{SERVING}rulesConfigMap: mine")).await.names("ConfigMap").len(), 1);
}

#[tokio::test]
async fn a_lone_pod_keeps_its_books_in_a_claim_through_an_update() {
    let upstream = Upstream::echo();
    let config = json!({"upstreams": [{"name": "api", "servers": [upstream.url()]}], "shutdown_delay": "0s"});
    let values = json!({"replicas": 1, "config": config, "rules": [{"name": "a", "limit": "3/month"}]});
    let release = Release::of(&values.to_string()).await;
    assert_eq!(release.gateways()["kind"], "StatefulSet");
    assert_eq!(release.data_volume()["spec"]["resources"]["requests"]["storage"], "1Gi");
    let gateway = release.start().await;
    assert_eq!(gateway.passes("/", 2).await, 2);
    let gateway = release.start_in(gateway.stop().await).await;
    assert_eq!(gateway.passes("/", 2).await, 1);
    assert!(gateway.folder.path("var/lib/penstock/data").is_dir());
}

#[tokio::test]
async fn an_update_never_starts_a_pod_beside_one_that_has_the_books() {
    let (recreate, rolling) = (json!({"type": "Recreate"}), json!({"rollingUpdate": {"maxUnavailable": 0}}));
    for (values, strategy) in [
        ("replicas: 1\npersistence: {enabled: false}\ndatabase: {secret: db}", &recreate),
        ("  data: /mine\nreplicas: 1", &recreate),
        ("  store: {redis: 'redis://redis'}\nreplicas: 1", &rolling),
        ("secretEnv: penstock\ndatabase: {secret: db}", &rolling),
    ] {
        assert_eq!(
            &Release::of(&format!("{SERVING}{values}")).await.gateways()["spec"]["strategy"],
            strategy,
            "{values}"
        );
    }
    assert_refused(&[
        ("database: {secret: db}", "only one gateway"),
        ("  database: postgres://db/a\nreplicas: 1\nautoscaling: {enabled: true}", "only one gateway"),
        ("  database: postgres://db/a\nreplicas: 1\ndatabase: {secret: db}", "database.secret replaces"),
        ("  data: /mine\npersistence: {enabled: true}", "config.data replaces"),
    ])
    .await;
}

#[tokio::test]
async fn a_fleet_gets_its_database_from_a_secret_and_a_claim_for_each_pod() {
    assert!(Release::of(SERVING).await.data_volume()["emptyDir"].is_object());
    let values = "secretEnv: penstock\ndatabase: {secret: db, key: uri}\nautoscaling: {enabled: true}\n\
                  persistence: {enabled: true, storageClass: fast}";
    let release = Release::of(&format!("{SERVING}{values}")).await;
    assert_eq!(release.variable("PENSTOCK_DATABASE")["valueFrom"]["secretKeyRef"], json!({"name": "db", "key": "uri"}));
    assert_eq!(release.data_volume()["spec"]["storageClassName"], "fast");
    let autoscaler = release.0.iter().find(|object| object["kind"] == "HorizontalPodAutoscaler").unwrap();
    assert_eq!(autoscaler["spec"]["scaleTargetRef"]["kind"], "StatefulSet");
}

#[tokio::test]
async fn the_number_of_gateways_follows_the_replicas() {
    for (values, gateways) in [
        ("replicas: 5", 5),
        ("replicas: 0", 1),
        ("autoscaling: {enabled: true, minReplicas: 3}", 3),
        ("  store: {gateways: 7}", 7),
    ] {
        assert_eq!(Release::of(&format!("{SERVING}{values}")).await.config()["store"]["gateways"], gateways);
    }
}

#[tokio::test]
async fn a_services_fields_are_passed_on() {
    let service =
        "{type: LoadBalancer, externalTrafficPolicy: Local, loadBalancerSourceRanges: [10.0.0.0/8], nodePort: 30080}";
    let release = Release::of(&format!("{SERVING}proxy: {{service: {service}}}")).await;
    let spec = &release.0.iter().find(|object| object["kind"] == "Service").unwrap()["spec"];
    assert_eq!(
        (&spec["externalTrafficPolicy"], &spec["loadBalancerSourceRanges"][0]),
        (&json!("Local"), &json!("10.0.0.0/8"))
    );
    assert_eq!(spec["ports"], json!([{"name": "http", "port": 80, "targetPort": "http", "nodePort": 30080}]));
}

#[tokio::test]
async fn rules_arrive_as_they_are_written() {
    let rule = "{name: closed, match: {header.x-a: [NO, on, '1.10', 010]}, action: block}";
    let quoted = "{name: closed, match: {header.x-a: ['NO', 'on', '1.10', '010']}, action: block, shadow: no}";
    for rules in [format!("|\n  # A list.\n  - {rule}"), format!("|\n  rules:\n  - {rule}"), format!("[{quoted}]")] {
        let gateway = Release::of(&format!("{SERVING}rules: {rules}\n")).await.start().await;
        for (value, blocked) in [("NO", true), ("on", true), ("1.10", true), ("010", true), ("false", false)] {
            assert_eq!(gateway.get("/").header("x-a", value).await.status == 403, blocked, "{rules}: {value}");
        }
    }
}

#[tokio::test]
async fn text_that_helm_may_have_changed_is_refused() {
    assert_refused(&[
        (
            "rules: [{match: {header.x-country: [SE, NO]}}]",
            "rules[0].match.header.x-country[1]: put the value in quotes",
        ),
        ("rules: [{overrides: [{when: {query.debug: on}}]}]", "rules[0].overrides[0].when.query.debug"),
        ("rules: [{unless: {query.v: 1.10}}]", "rules: |"),
        ("rules: [{response: {headers: {status: 010}}}]", "response.headers.status"),
        ("rules: [{cost: {tokens: {input: 0.00001}}}]", "cost.tokens.input"),
        ("  admin: {token: 1e5}", "config.admin.token"),
        ("  tracing: {headers: {on: a}}", "config.tracing.headers: Helm may have changed a key"),
        ("image: {tag: 1.10}", "image.tag"),
        ("secretFiles: [1.10]", "secretFiles[0]"),
        ("nodeSelector: {region: NO}", "nodeSelector.region"),
    ])
    .await;
}

/// Adds the names of the fields under `schema` that take a number or a boolean. `field` is the one that it belongs to.
fn add_typed_fields<'a>(root: &'a Value, schema: &'a Value, field: &'a str, names: &mut BTreeSet<&'a str>) {
    let types: Vec<_> = schema["type"].as_array().map_or(vec![&schema["type"]], |types| types.iter().collect());
    let has = |name: &str| types.iter().any(|it| *it == name);
    if (has("integer") || has("number") || has("boolean")) && !(has("string") && has("boolean")) {
        names.insert(field);
    }
    for (name, schema) in schema["properties"].as_object().into_iter().flatten() {
        add_typed_fields(root, schema, name, names);
    }
    let named = schema["$ref"].as_str().and_then(|path| root.pointer(&path[1..]));
    let choices = ["anyOf", "oneOf", "allOf"].into_iter().filter_map(|word| schema[word].as_array()).flatten();
    for inner in choices.chain(named).chain(schema.get("items")).chain(schema.get("additionalProperties")) {
        add_typed_fields(root, inner, field, names);
    }
}

#[tokio::test]
async fn the_chart_knows_each_field_that_holds_a_number_or_a_boolean() {
    let schemas =
        [run(&mut penstock(["schema", "config"])).await.json(), run(&mut penstock(["schema", "rules"])).await.json()];
    let mut names = BTreeSet::new();
    schemas.iter().for_each(|schema| add_typed_fields(schema, schema, "", &mut names));
    let template = shipped("deploy/helm/penstock/templates/_unchanged.tpl");
    let listed = template.split("define \"penstock.typedFields\" -}}").nth(1).unwrap().split("{{").next().unwrap();
    let listed: BTreeSet<_> = listed.split_whitespace().collect();
    let differing: Vec<_> = names.symmetric_difference(&listed).collect();
    assert!(
        differing.is_empty(),
        "add these to typedFields in the chart's _unchanged.tpl, or remove them: {differing:?}"
    );
}
