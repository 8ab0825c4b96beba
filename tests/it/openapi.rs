//! `/api/openapi.json` says what the routes do.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::harness::{Client, Gateway, Reply, Setup};

const METHODS: [&str; 5] = ["get", "post", "put", "patch", "delete"];

/// Has what the document's examples name, and a client that has been refused.
async fn gateway_and_document() -> (Gateway, Value) {
    let setup = Setup::new("rules: [{name: monthly, key: account, limit: 1/month}]").with_decisions();
    let setup = setup.config("identity: {accounts: {key: header.x-api-key}}");
    let gateway = setup.file("accounts.csv", "key,account,plan\nacme-key,acme,pro\n").start().await;
    gateway.folder.penstock(["accounts", "import", "accounts.csv"]).await.success();
    assert_eq!(gateway.get("/").header("x-api-key", "acme-key").passes(2).await, 1);
    let document = gateway.admin.get("/api/openapi.json").await.json();
    (gateway, document)
}

fn entries(object: &Value) -> impl Iterator<Item = (&String, &Value)> {
    object.as_object().into_iter().flatten()
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// Each path, method and operation, in the document's order.
fn operations(document: &Value) -> impl Iterator<Item = (&str, String, &Value)> {
    entries(&document["paths"]).flat_map(|(path, item)| {
        let methods = entries(item).filter(|(method, _)| METHODS.contains(&method.as_str()));
        methods.map(|(method, operation)| (path.as_str(), method.to_uppercase(), operation))
    })
}

fn listener<'a>(gateway: &'a Gateway, document: &Value, path: &str) -> &'a Client {
    if document["paths"][path]["servers"].is_null() { &gateway.admin } else { &gateway.decisions }
}

fn example_query(operation: &Value) -> String {
    let pair = |parameter: &Value| {
        let example = parameter["example"].as_str().or(parameter["example"][0].as_str())?;
        Some(format!("{}={example}", parameter["name"].as_str()?))
    };
    items(&operation["parameters"]).filter_map(pair).collect::<Vec<_>>().join("&")
}

fn resolved<'a>(document: &'a Value, node: &'a Value) -> &'a Value {
    node["$ref"].as_str().map_or(node, |reference| document.pointer(&reference[1..]).expect(reference))
}

/// Stricter than JSON Schema: a field that the schema does not name is a fault.
fn assert_fits(document: &Value, schema: &Value, value: &Value, at: &str) {
    let schema = resolved(document, schema);
    if *schema == true {
        return;
    }
    if let [object, null] = items(&schema["anyOf"]).collect::<Vec<_>>()[..] {
        return assert_fits(document, if value.is_null() { null } else { object }, value, at);
    }
    let kind = match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(number) if number.is_f64() => "number",
        Value::Number(_) => "integer",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    };
    let allows = |name: &Value| name == kind || (name == "number" && kind == "integer");
    assert!(allows(&schema["type"]) || items(&schema["type"]).any(allows), "{at} is {value}");
    assert!(schema["enum"].is_null() || items(&schema["enum"]).any(|it| it == value), "{at} is {value}");
    for name in items(&schema["required"]).filter(|_| value.is_object()) {
        assert!(value.get(name.as_str().unwrap()).is_some(), "{at} lacks {name}");
    }
    for (name, field) in entries(value) {
        let of_field = schema["properties"].get(name).unwrap_or(&schema["additionalProperties"]);
        assert_fits(document, of_field, field, &format!("{at}.{name}"));
    }
    items(value).for_each(|item| assert_fits(document, &schema["items"], item, &format!("{at}[]")));
}

fn assert_documented(document: &Value, operation: &Value, reply: &Reply) {
    let name = operation["operationId"].as_str().unwrap();
    let response = resolved(document, &operation["responses"][reply.status.to_string()]);
    assert!(response.is_object(), "{name}: {reply:?}");
    if reply.status != 204 {
        let media_type = reply.header("content-type").split(';').next().unwrap();
        let body = if media_type.ends_with("json") { reply.json() } else { reply.text().into() };
        assert_fits(document, &response["content"][media_type]["schema"], &body, name);
    }
}

#[tokio::test]
async fn every_example_succeeds_and_its_answer_fits_the_document() {
    let (gateway, document) = gateway_and_document().await;
    let (mut hold, mut key, mut operations) = (Value::Null, String::new(), Vec::from_iter(operations(&document)));
    operations.sort_by_key(|(.., operation)| operation["operationId"] == "deleteAccount");
    for (path, method, operation) in operations {
        let target = path.replace("{id}", if path.starts_with("/api/keys") { &key } else { "acme" });
        let mut call =
            listener(&gateway, &document, path).request(&method, &format!("{target}?{}", example_query(operation)));
        if let Some(body) = operation["requestBody"]["content"].get("application/json") {
            let mut example = body["example"].clone();
            assert_fits(&document, &body["schema"], &example, path);
            if path == "/v1/settle" {
                example["hold"] = hold.take();
            }
            call = call.body(example.to_string());
        }
        let reply = call.await;
        assert!(matches!(reply.status, 200 | 201 | 204), "{method} {path}: {reply:?}");
        assert_documented(&document, operation, &reply);
        if path == "/v1/check" {
            hold = reply.json()["hold"].take();
        } else if reply.status == 201 {
            key = reply.json()["id"].as_str().unwrap().to_owned();
        }
    }
    let refused = json!({"request": {"url": "http://api.test/"}}).to_string();
    let reply = gateway.decisions.request("POST", "/v1/check").body(refused).await;
    assert_eq!(reply.json()["allowed"], false);
    assert_documented(&document, &document["paths"]["/v1/check"]["post"], &reply);
}

#[tokio::test]
async fn the_routes_and_methods_are_those_of_the_document() {
    let (gateway, document) = gateway_and_document().await;
    let pages = [include_str!("../../docs/admin.md"), include_str!("../../docs/accounts.md")];
    let rows = pages
        .iter()
        .flat_map(|page| page.lines())
        .filter(|row| row.starts_with('|'))
        .filter_map(|row| row.split_once(" /")?.1.split_once("` |"));
    let listed = rows.map(|(path, _)| format!("/{path}")).filter(|path| path != "/");
    let others = ["/api/openapi.json", "/api/status", "/v1/check", "/v1/settle"].map(String::from);
    let documented: BTreeSet<_> = entries(&document["paths"]).map(|(path, _)| path.clone()).collect();
    assert_eq!(documented, listed.chain(others).collect());
    for (path, item) in entries(&document["paths"]) {
        for method in METHODS {
            let reply =
                listener(&gateway, &document, path).request(&method.to_uppercase(), &path.replace("{id}", "x")).await;
            assert_eq!(reply.status == 405, item[method].is_null(), "{method} {path}");
        }
    }
    for (path, allowed) in [("/api/bans", "GET, HEAD, PUT, DELETE"), ("/api/search", "POST"), ("/nope", "GET, HEAD")] {
        assert_eq!(gateway.admin.request("PATCH", path).await.header("allow"), allowed);
    }
}

/// A route that meets an unknown name lists those that it knows.
#[tokio::test]
async fn the_parameters_and_fields_are_those_of_the_document() {
    let (gateway, document) = gateway_and_document().await;
    for (path, method, operation) in operations(&document) {
        let fields = &operation["requestBody"]["content"]["application/json"]["schema"]["properties"];
        let parameters = items(&operation["parameters"]).filter_map(|parameter| parameter["name"].as_str());
        let documented: BTreeSet<_> = parameters.chain(entries(fields).map(|(name, _)| name.as_str())).collect();
        let call = listener(&gateway, &document, path).request(&method, &format!("{}?x=1", path.replace("{id}", "x")));
        let reply = if fields.is_null() { call.await } else { call.body(r#"{"x": 1}"#).await };
        assert_documented(&document, operation, &reply);
        assert_eq!(reply.status == 400, !operation["responses"]["400"].is_null(), "{method} {path}");

        let detail =
            if reply.status == 400 { reply.json()["detail"].as_str().unwrap().to_owned() } else { String::new() };
        let known: BTreeSet<_> = match (detail.split_once("route takes "), detail.split_once("expected")) {
            (Some((_, list)), _) => list.trim_end_matches('.').split(", ").collect(),
            (_, Some((_, list))) => list.split('`').skip(1).step_by(2).collect(),
            _ => BTreeSet::new(),
        };
        assert_eq!(known, documented, "{method} {path}: {detail}");
    }
}

#[tokio::test]
async fn every_api_route_needs_a_token_and_the_read_token_opens_only_those_that_change_nothing() {
    let setup = Setup::new("rules: []").env("PENSTOCK_ADMIN_TOKEN", "open-sesame");
    let gateway = setup.env("PENSTOCK_ADMIN_READ_TOKEN", "just-looking").start().await;
    let document = gateway.admin.get("/api/openapi.json").header("authorization", "Bearer just-looking").await.json();
    for (path, method, operation) in operations(&document).filter(|(path, ..)| !path.starts_with("/v1/")) {
        let call = gateway.admin.request(&method, &path.replace("{id}", "x"));
        let (without, reading) = (call.clone().await, call.header("authorization", "Bearer just-looking").await);
        assert_eq!(without.status == 401, path.starts_with("/api/"), "{method} {path}");
        let only_reads = method == "GET" || ["/api/search", "/api/explain"].contains(&path);
        assert_eq!(reading.status != 403, only_reads, "{method} {path}");
        assert_documented(&document, operation, &without);
        assert_documented(&document, operation, &reading);
    }
}

#[tokio::test]
async fn every_operation_has_its_own_id_and_every_reference_resolves() {
    let (_gateway, document) = gateway_and_document().await;
    let ids: Vec<_> = operations(&document).filter_map(|(.., operation)| operation["operationId"].as_str()).collect();
    assert_eq!(BTreeSet::from_iter(&ids).len(), operations(&document).count(), "{ids:?}");
    for rest in document.to_string().split(r##""$ref":"#"##).skip(1) {
        let pointer = rest.split('"').next().unwrap();
        assert!(document.pointer(pointer).is_some_and(Value::is_object), "{pointer}");
    }
}
