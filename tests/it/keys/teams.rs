//! A team's limit is written once, and holds beside each member's own.

use serde_json::{Value, json};

use super::{Place, in_every_place, issue, put, send, sign_up};
use crate::harness::{Folder, Gateway, Setup, assert_mentions, eventually};

in_every_place!(members_share_their_teams_budget, a_parent_must_exist_and_make_no_circle_and_no_fifth_level);

const RULES: &str = "rules:
  - {name: own, key: account, limit: 3/month}
  - {name: team, key: account.parent, limit: 2/month, limit_from: account.parent.budget}";

async fn members_share_their_teams_budget(place: Place) {
    let fleet = place.fleet(RULES).await;
    put(&fleet[0], "search", json!({"fields": {"budget": 5}})).await;
    let ann = sign_up(&fleet[0], "ann", json!({"parent": "search"})).await;
    let bob = sign_up(&fleet[0], "bob", json!({"parent": "search"})).await;
    assert_eq!((ann.at(&fleet[0]).passes(5).await, bob.at(fleet.turn(1)).passes(5).await), (3, 2));
    let usage = fleet[0].admin.get("/api/usage?rule=team&key=search").await.json();
    assert_eq!([&usage["used"], &usage["limit"]], [5, 5]);

    let of_team = fleet[0].admin.get("/api/client?field=account&value=search").await.json();
    assert_eq!([&of_team["rules"][1]["rule"], &of_team["rules"][1]["used"]], [&json!("team"), &json!(5)]);
    for_a_member_the_teams_name_is_asked_for(&fleet[0]).await;

    for name in ["solo-1", "solo-2"] {
        assert_eq!(sign_up(&fleet[0], name, Value::Null).await.at(fleet.turn(1)).passes(5).await, 2, "{name}");
    }
    send(&fleet[0], "PATCH", "/api/accounts/search", json!({"fields": {"budget": 7}})).await;
    eventually("the budget is raised", async || bob.at(fleet.turn(1)).await.status == 200).await;
    let of_team = issue(&fleet[0], "search", Value::Null).await;
    assert_eq!(of_team.at(fleet.turn(1)).passes(3).await, 1, "a team's own key spends the same budget");
}

async fn for_a_member_the_teams_name_is_asked_for(gateway: &Gateway) {
    let refused =
        send(gateway, "PUT", "/api/overrides", json!({"rule": "team", "key": "ann", "times": 2, "for": "1h"})).await;
    assert!(refused.status == 400 && refused.text().contains("the team's name"), "{refused:?}");
    let granted = send(gateway, "POST", "/api/credits", json!({"rule": "team", "key": "ann", "amount": 1})).await;
    assert_mentions(granted.json()["warning"].as_str().unwrap(), &["the team's name"]);
}

async fn a_parent_must_exist_and_make_no_circle_and_no_fifth_level(place: Place) {
    let fleet = place.fleet("rules: [{name: top, key: account.parent.parent.parent, limit: 9/day, limit_from: account.parent.parent.parent.budget}]").await;
    put(&fleet[0], "a", json!({"fields": {"budget": 4}})).await;
    for (name, parent) in [("b", "a"), ("c", "b"), ("d", "c")] {
        put(&fleet[0], name, json!({"parent": parent})).await;
    }
    put(&fleet[0], "above", Value::Null).await;
    assert_eq!(issue(&fleet[0], "d", Value::Null).await.limit(fleet.turn(1)).await, 4);

    let before = fleet[0].admin.get("/api/accounts").await.text();
    for (name, body, cause) in [
        ("e", json!({"parent": "nobody"}), "names no account"),
        ("e", json!({"parent": "d"}), "four levels"),
        ("a", json!({"parent": "above"}), "four levels"),
        ("a", json!({"parent": "d"}), "circle"),
        ("b", json!({"parent": "b"}), "circle"),
        ("above", json!({"fields": {"budget": "lots"}}), "rule top can't use"),
    ] {
        let reply = send(fleet.turn(1), "PUT", &format!("/api/accounts/{name}"), body).await;
        assert!(reply.status == 400 && reply.text().contains(cause), "{cause}: {reply:?}");
    }
    assert_eq!(send(&fleet[0], "DELETE", "/api/accounts/c", Value::Null).await.status, 409);
    assert_eq!(fleet[0].admin.get("/api/accounts").await.text(), before);

    let patch = async |body| send(&fleet[0], "PATCH", "/api/accounts/d", body).await.json()["parent"].clone();
    assert_eq!([patch(json!({})).await, patch(json!({"parent": null})).await], [json!("c"), Value::Null]);
}

#[tokio::test]
async fn two_gateways_can_not_make_a_circle_between_them() {
    let place = Place(Some(super::Database::postgres()));
    let fleet = place.fleet("rules: []").await;
    for round in 0..10 {
        let names = [format!("x{round}"), format!("y{round}")];
        for name in &names {
            put(&fleet[0], name, Value::Null).await;
        }
        let link = async |at: usize| {
            send(&fleet[at], "PATCH", &format!("/api/accounts/{}", names[at]), json!({"parent": names[1 - at]}))
                .await
                .status
        };
        let (one, other) = tokio::join!(link(0), link(1));
        assert_eq!(one + other, 200 + 400);
    }
}

const FILE: &str = "identity: {accounts: {key: header.x-api-key, file: accounts.csv}}";

async fn passes(gateway: &Gateway, key: &str) -> usize {
    gateway.get("/").header("x-api-key", key).passes(5).await
}

#[tokio::test]
async fn a_file_has_parents_and_keys_that_expire() {
    let csv = "key,account,parent,budget,Key expires
,search,,4,
k-ann,ann,search,,never
k-bob,bob,search,,2999-01-01 10:00
k-old,bob,search,,2001-01-01
k-cat,cat,plain text,,
k-dan,dan,plain text,,
k-eve,eve,fay,1,
k-fay,fay,eve,3,";
    let gateway = Setup::new(RULES).config(FILE).file("accounts.csv", csv).start().await;
    assert_eq!(gateway.get("/").header("x-api-key", "k-old").await.status, 401);
    for (key, passed) in [("k-ann", 3), ("k-bob", 1), ("k-cat", 2), ("k-dan", 0), ("k-eve", 3), ("k-fay", 1)] {
        assert_eq!(passes(&gateway, key).await, passed, "{key}");
    }
}

#[tokio::test]
async fn a_files_faults_with_parents_and_expiries_have_their_lines() {
    for (rows, cause) in [
        (",stray,,,", "no key"),
        (",search,,lots,\nk-ann,ann,search,,", "rule team can't use"),
        ("k-ann,ann,,,05/06/2030", "key_expires"),
    ] {
        let folder = Folder::with("penstock.yaml", format!("rules: rules.yaml\n{FILE}"));
        folder.write("rules.yaml", RULES);
        folder.write("accounts.csv", format!("key,account,parent,budget,key_expires\n{rows}"));
        assert_mentions(
            folder.penstock(["check", "--config", "penstock.yaml"]).await.failure(),
            &["accounts.csv:2", cause],
        );
    }
}

#[tokio::test]
async fn a_team_that_a_file_gave_itself_for_a_parent_keeps_its_members_and_can_be_moved() {
    let gateway = Place(None).setup(RULES).file("a.csv", "key,account,parent\nk1,team,team\nk2,ann,team").start().await;
    gateway.folder.penstock(["accounts", "import", "a.csv", "--config", "penstock.yaml"]).await.success();
    assert_eq!(send(&gateway, "DELETE", "/api/accounts/team", Value::Null).await.status, 409);
    put(&gateway, "company", json!({})).await;
    assert_eq!(send(&gateway, "PATCH", "/api/accounts/team", json!({"parent": "company"})).await.status, 200);
}
