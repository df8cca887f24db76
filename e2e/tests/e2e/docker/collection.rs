//! The collection of images meets the start of a container.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use drover_e2e::docker::{Image, has_docker};
use drover_e2e::{Cluster, Store, until};
use serde_json::json;

use crate::manifests::*;

/// Stands before Docker's socket, and keeps each request for a new container back until it is opened.
#[derive(Default)]
struct Gate {
    is_holding: AtomicBool,
    is_open: AtomicBool,
    listings: AtomicUsize,
}

impl Gate {
    fn listen(path: &Path) -> Arc<Self> {
        let (listener, gate) = (UnixListener::bind(path).unwrap(), Arc::<Self>::default());
        let own = gate.clone();
        std::thread::spawn(move || {
            for mut agent in listener.incoming().flatten() {
                let (mut docker, gate) = (UnixStream::connect("/var/run/docker.sock").unwrap(), own.clone());
                let ends = (agent.try_clone().unwrap(), docker.try_clone().unwrap());
                std::thread::spawn(move || gate.pass(ends.0, ends.1));
                std::thread::spawn(move || (std::io::copy(&mut docker, &mut agent), agent.shutdown(Shutdown::Both)));
            }
        });
        gate
    }

    fn pass(&self, mut agent: UnixStream, mut docker: UnixStream) -> std::io::Result<()> {
        let mut buffer = [0; 8192];
        while let Ok(length @ 1..) = agent.read(&mut buffer) {
            let request = String::from_utf8_lossy(&buffer[..length]);
            self.listings.fetch_add(request.contains("/containers/json").into(), SeqCst);
            if request.contains("/containers/create") {
                self.is_holding.store(true, SeqCst);
                until("the gate is opened", || self.is_open.load(SeqCst));
            }
            docker.write_all(&buffer[..length])?;
        }
        docker.shutdown(Shutdown::Write)
    }
}

#[test]
fn an_image_is_not_collected_between_its_pull_and_its_container() {
    if !has_docker() {
        return;
    }
    let (image, mut cluster) = (Image::build(None), Cluster::start(Store::Embedded, 0));
    let (gate, flags) = (Gate::listen(&cluster.sandbox.path("gate")), ["--drivers", "docker", "--keep-images", "0"]);
    let mut agent = cluster.sandbox.command(&cluster.agent_args("a", &flags));
    agent.env("DOCKER_HOST", format!("unix://{}", cluster.sandbox.path("gate").display()));
    cluster.add_agent_as("a", agent);
    let (mut registry, remote) = image.publish(cluster.sandbox.root());
    let config = json!({"image": remote, "auth": {"username": "tester", "password": "open-sesame"}});
    cluster.apply(&batch("j", 1, "true").with_task(json!({"driver": "docker", "config": config})).with_group(once()));

    until("the image has come", || gate.is_holding.load(SeqCst));
    registry.kill();
    let before = gate.listings.load(SeqCst);
    // Each sweep begins with a listing.
    until("a whole sweep has passed", || gate.listings.load(SeqCst) >= before + 2);
    let has_image = || image.docker(&["image", "inspect", &remote]).code == Some(0);
    let was_kept = has_image();
    gate.is_open.store(true, SeqCst);
    assert!(was_kept);
    cluster.api.await_phase("j", drover_schemas::JobPhase::Complete);
    until("it is collected afterwards", || !has_image());
}
