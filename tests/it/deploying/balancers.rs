//! Gateways restart in turn behind a balancer, and no request fails.

use std::cell::Cell;
use std::net::{Ipv4Addr, SocketAddr};
use std::process::Command;

use super::shipped;
use crate::harness::{Client, Folder, Port, Process, Setup, Signal, eventually, pause};

/// `start` is given the shipped file with local addresses, and the port to listen on.
async fn restart_in_turn(file: &str, start: impl FnOnce(&Folder, String, u16) -> Process) {
    let (front, ports) = (Port::reserve(), [(); 2].map(|()| [Port::reserve(), Port::reserve()]));
    let mut config = shipped(file);
    assert!(shipped("docs/deploying.md").contains(file), "the manual names {file}");
    let mut setups = Vec::new();
    for (host, [proxy, admin]) in ["10.0.0.1", "10.0.0.2"].into_iter().zip(&ports) {
        let (proxy, admin) = (proxy.number, admin.number);
        config = config.replace(&format!("{host}:8080"), &format!("127.0.0.1:{proxy}"));
        config = config.replace(&format!("{host} port 9280"), &format!("127.0.0.1 port {admin}"));
        let own =
            format!("{{listen: '127.0.0.1:{proxy}', admin: {{listen: '127.0.0.1:{admin}'}}, shutdown_delay: 2s}}");
        setups.push(Setup::new("rules: []").config(&own).config("identity: {trusted_proxies: [127.0.0.1]}"));
    }
    let mut gateways = [setups[0].start().await, setups[1].start().await];
    let folder = Folder::new();
    let _balancer = start(&folder, config, front.number);
    let client = Client::new(SocketAddr::from((Ipv4Addr::LOCALHOST, front.number)));
    eventually("the balancer serves", async || client.get("/").try_send().await.is_ok_and(|it| it.status == 200)).await;

    let names = ["x-forwarded-proto", "x-forwarded-host", "forwarded"];
    names.iter().fold(client.get("/forged"), |call, name| call.header(name, "forged")).await;
    let seen = gateways.iter().flat_map(|gateway| gateway.upstream().seen()).find(|seen| seen.target == "/forged");
    assert!(seen.unwrap().headers.values().all(|value| value != "forged"), "a client's header was believed");

    let (sent, done) = (Cell::new(0), Cell::new(false));
    let traffic = async {
        while !done.get() {
            let reply = client.request(["GET", "POST"][sent.get() % 2], "/").await;
            assert_eq!(reply.status, 200, "request {}", sent.get());
            sent.update(|sent| sent + 1);
            pause(2).await;
        }
    };
    let some_traffic = async || {
        let before = sent.get();
        eventually("requests are served", async || sent.get() > before + 20).await;
    };
    let restarts = async {
        for (gateway, setup) in gateways.iter_mut().zip(&setups) {
            gateway.process.signal(Signal::TERM);
            assert!(gateway.process.exit().await.success());
            some_traffic().await;
            *gateway = setup.start().await;
        }
        some_traffic().await;
        done.set(true);
    };
    tokio::join!(traffic, restarts);
}

#[tokio::test]
async fn behind_nginx() {
    restart_in_turn("deploy/balancers/nginx.conf", |folder, config, port| {
        Process::nginx(folder, &config.replace("listen 80;", &format!("listen 127.0.0.1:{port};")))
    })
    .await;
}

#[tokio::test]
async fn behind_haproxy() {
    restart_in_turn("deploy/balancers/haproxy.cfg", |folder, config, port| {
        folder.write("haproxy.cfg", config.replace("bind :80", &format!("bind 127.0.0.1:{port}")));
        Process::spawn(Command::new("haproxy").args(["-db", "-n", "100", "-f"]).arg(folder.path("haproxy.cfg")))
    })
    .await;
}
