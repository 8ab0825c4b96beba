//! `penstock demo`

use crate::harness::{Folder, Gateway, eventually, penstock};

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
