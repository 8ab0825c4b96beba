//! `penstock demo`

use crate::harness::{Folder, Gateway, Signal, eventually, penstock};

async fn demo_in(folder: Folder) -> Gateway {
    Gateway::spawn(&mut penstock(["demo", "--listen", "127.0.0.1:0", "--admin", "127.0.0.1:0"]), folder).await
}

#[tokio::test]
async fn the_demo_needs_no_files_and_its_loop_reaches_a_429() {
    let demo = demo_in(Folder::new()).await;
    assert_eq!(demo.post("/a?b").body("hello").await.json()["body_bytes"], 5);
    eventually("the loop is printed", async || demo.process.stdout().contains("done")).await;
    let welcome = demo.process.stdout();
    assert!(welcome.contains(&format!("curl -i http://{}/", demo.proxy.address)));
    let requests = welcome.split("$(seq ").nth(1).unwrap().split(')').next().unwrap().parse().unwrap();
    assert!(demo.passes("/", requests).await < requests);
}

#[tokio::test]
async fn the_demo_watches_the_rules_folder_where_it_runs() {
    let folder = Folder::new();
    folder.write("rules/rules.yaml", "rules: [{name: mine, limit: 2/hour}]");
    let demo = demo_in(folder).await;
    assert_eq!(demo.passes("/", 3).await, 2);
    demo.edit_rules("rules: []").await;
    assert_eq!(demo.passes("/", 3).await, 3);
}

#[tokio::test]
async fn the_demo_sends_no_traffic_of_its_own_under_rules_that_it_was_given() {
    let mut command = penstock(["demo", "--listen", "127.0.0.1:0", "--admin", "127.0.0.1:0", "--rules", "mine.yaml"]);
    let demo = Gateway::spawn(&mut command, Folder::with("mine.yaml", "rules: [{name: mine, limit: 2/hour}]")).await;
    eventually("the welcome is printed", async || demo.process.stdout().contains("Ctrl-C")).await;
    assert!(!demo.process.stdout().contains("Sample customers"));
    assert_eq!(demo.admin.get("/api/rules").await.json()["rules"].as_array().unwrap().len(), 1);
    assert_eq!(demo.metric("penstock_requests_total").await, 0.0);
}

#[tokio::test]
async fn the_demo_removes_its_sample_files_and_leaves_the_users_rules() {
    let (folder, temporary) = (Folder::with("rules/rules.yaml", "rules: []"), Folder::new());
    let mut command = penstock(["demo", "--listen", "127.0.0.1:0", "--admin", "127.0.0.1:0"]);
    let mut demo = Gateway::spawn(command.env("TMPDIR", temporary.root()), folder).await;
    let files = || std::fs::read_dir(temporary.root()).unwrap().count();
    assert_eq!(files(), 1);
    demo.process.signal(Signal::INT);
    assert!(demo.process.exit().await.success());
    assert_eq!((files(), demo.folder.read("rules/rules.yaml").as_str()), (0, "rules: []"));
}

#[tokio::test]
async fn the_demo_sheds_a_greedy_customer_and_serves_the_visitor() {
    let demo = demo_in(Folder::new()).await;
    eventually("some exports are shed", async || demo.metric("penstock_capacity_shed_total").await > 0.).await;
    assert!(demo.process.stdout().contains("-H 'host: exports.example'"));
    eventually("the visitor is served", async || demo.get("/").header("host", "exports.example").await.status == 200)
        .await;
}

#[tokio::test]
async fn the_demo_takes_a_capacity() {
    let arguments = ["demo", "--listen", "127.0.0.1:0", "--admin", "127.0.0.1:0", "--capacity", "5"];
    let demo = Gateway::spawn(&mut penstock(arguments), Folder::new()).await;
    assert_eq!((demo.get("/").await.status, demo.metric("penstock_capacity_limit").await), (200, 5.));
}
