//! The limits of requests, and clients that are too fast or too slow.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use drover_client::Client;
use drover_e2e::{Api, Cluster, Events, Ran, Store, eventually, until};
use futures::{FutureExt, StreamExt};
use http::Method;
use http_body_util::BodyExt;
use serde_json::{Value, json};

use crate::api::MAPS;
use crate::manifests::*;

#[test]
fn malformed_and_oversized_input_gets_a_status_that_names_the_cause() {
    let cluster = Cluster::start(Store::Embedded, 0);
    cluster.apply(&config_map("m"));
    let laughs = (1..12).fold("a0: &a0 [x, x, x, x, x, x, x, x]\n".to_owned(), |text, n| {
        format!("{text}a{n}: &a{n} [{}]\n", vec![format!("*a{}", n - 1); 8].join(", "))
    });
    let (one, jobs) = (format!("{MAPS}/m"), format!("{}/jobs", Api::DEFAULT));
    let many = json!(vec![json!({"verb": "delete", "resource": "jobs", "namespace": "default", "name": "j"}); 1001]);
    let copies: Value = (0..40).map(|n| json!({"op": "copy", "from": "", "path": format!("/c{n}")})).collect();
    for (method, path, media_type, body, code, cause) in [
        (Method::POST, MAPS, "json", " ".repeat((3 << 20) + 1), 413, "longer than 3145728 bytes"),
        (Method::POST, "/drover/v1/writes", "json", many.to_string(), 413, "at most 1000 writes"),
        (Method::POST, MAPS, "json", "[".repeat(100_000), 422, "nested"),
        (Method::POST, MAPS, "yaml", "[".repeat(100) + &"]".repeat(100), 422, "nested more than 64"),
        (Method::POST, MAPS, "yaml", "[".repeat(100_000), 422, "nested more than 64"),
        (Method::POST, MAPS, "yaml", laughs, 422, "aliases expand"),
        (Method::POST, &jobs, "json", batch("j", 100_001, "true").to_string(), 422, "100000"),
        (Method::PATCH, &one, "json-patch+json", copies.to_string(), 422, "the patch cannot be applied"),
        (Method::POST, MAPS, "json", "{\"a\": ".into(), 400, "line 1 column 6"),
        (Method::POST, MAPS, "json", r#"{"a": 1, "a": 2}"#.into(), 400, "duplicate key \"a\""),
        (Method::POST, MAPS, "yaml", "a: 1\n b: 2\n".into(), 400, "line 2"),
        (Method::POST, MAPS, "vnd.kubernetes.protobuf", "k8s\0\x12\x7fshort".into(), 400, "as protobuf"),
        (Method::POST, MAPS, "xml", "<a/>".into(), 415, "application/xml"),
        (Method::PATCH, &one, "json-patch+json", r#"[{"op": "jump"}]"#.into(), 422, "the patch cannot be applied"),
        (Method::PATCH, &one, "strategic-merge-patch+json", r#"{"$patch": "jump"}"#.into(), 422, "$patch"),
        (Method::GET, &format!("{MAPS}?continue=00ff"), "json", String::new(), 400, "continue token"),
    ] {
        let (found, message) = cluster.api.send(method, path, &format!("application/{media_type}"), body.as_bytes());
        assert!(found == code && message.contains(cause), "{media_type} {body:.40}: {found} {message:.300}");
    }
    let mut long = crate::watches::curl(&cluster, &format!("{MAPS}?labelSelector={}", "a".repeat(20_000)));
    assert!(Ran::of(long.arg("--http1.1"), b"").succeeds().contains(r#""code":413"#));
}

#[test]
fn a_connection_or_a_body_that_dawdles_is_cut_off() {
    let cluster = Cluster::start(Store::Embedded, 0);
    let mut stranger = TcpStream::connect(cluster.url.replace("https://", "")).unwrap();
    stranger.write_all(&[0x16]).unwrap();
    let mut request = Client::request(Method::POST, MAPS, None::<&()>).unwrap();
    *request.body_mut() = drover_client::stream_body(futures::stream::pending());
    request
        .extensions_mut()
        .insert(drover_client::Deadlines { answer: Some(std::time::Duration::from_secs(90)), progress: None });
    assert_eq!(cluster.api.block_on(cluster.api.client.send(request)).unwrap_err().code(), Some(408));
    stranger.set_read_timeout(Some(std::time::Duration::from_secs(60))).unwrap();
    assert_eq!(stranger.read(&mut [0; 8]).unwrap(), 0);
}

#[test]
fn watches_are_limited_for_each_identity_alone() {
    let cluster = Cluster::start(Store::Embedded, 0);
    let greedy = cluster.user("greedy", &["--role", "viewer"]);
    let (path, connections) = (format!("{MAPS}?watch=true"), [(); 4].map(|()| Api::new(greedy.access.clone())));
    let mut open: Vec<Events> = (0..2048).map(|number| connections[number % 4].watch(&path).unwrap()).collect();
    let (code, message) = greedy.refusal(Method::GET, &path, &Value::Null);
    assert!(code == 429 && message.contains("2048 watches"), "{code} {message}");
    assert!(greedy.items(MAPS).is_empty() && cluster.api.watch(&path).is_ok());
    open.pop();
    eventually("one that is closed makes room", || greedy.watch(&path).ok());
}

#[test]
fn a_flood_from_one_client_starves_neither_heartbeats_nor_controllers() {
    let cluster = Cluster::start(Store::Embedded, 1);
    cluster.apply(
        &(0..100).map(|n| config_map(&format!("m{n}")).with(json!({"data": {"a": "x".repeat(2000)}}))).collect(),
    );
    let (flooder, session) = (cluster.user("flooder", &["--role", "editor"]), cluster.api.node("a").status.session);
    let (connections, refused) = ([(); 3].map(|()| Api::new(flooder.access.clone())), AtomicUsize::new(0));
    let one = async |number: usize| {
        let request = match number % 2 {
            0 => Client::request(Method::GET, MAPS, None::<&()>),
            _ => Client::request(
                Method::PATCH,
                &format!("{MAPS}/m{}", number % 100),
                Some(&json!({"data": {"n": number.to_string()}})),
            ),
        };
        match connections[number % 3].client.send(request.unwrap()).await {
            Ok(response) => drop(response.collect().await),
            Err(error) => drop(refused.fetch_add((error.code() == Some(429)).into(), SeqCst)),
        }
    };
    let (stop, stopped) = futures::channel::oneshot::channel::<()>();
    std::thread::scope(|threads| {
        let flood = threads.spawn(|| {
            let flood =
                futures::stream::iter(0..5_000_000).map(one).buffer_unordered(2500).take_until(stopped.map(drop));
            flooder.block_on(flood.count())
        });
        let _stop_when_dropped = stop;
        until("the flood is past the limit", || refused.load(SeqCst) > 0);
        // Longer than a node may be silent.
        cluster.apply_and_wait(&batch("through-the-flood", 2, "sleep 12"));
        assert!(!flood.is_finished());
    });
    let status = cluster.api.node("a").status;
    assert_eq!((status.is_ready(), status.session), (true, session));
}

#[test]
fn a_slow_watcher_is_cut_off_costs_the_others_nothing_and_resumes() {
    let cluster = Cluster::start(Store::Embedded, 0);
    let first =
        cluster.api.call(Method::POST, MAPS, &config_map("big").with(json!({"data": {"a": "x".repeat(1_000_000)}})));
    let from = |object: &Value| {
        format!("{MAPS}?watch=true&resourceVersion={}", object["metadata"]["resourceVersion"].as_str().unwrap())
    };
    let [slow, mut quick] = [(); 2].map(|()| cluster.api.watch(&from(&first)).unwrap());
    for number in 0..44 {
        cluster.api.call(Method::PATCH, &format!("{MAPS}/big"), &json!({"data": {"n": number.to_string()}}));
        assert_eq!(quick.next().unwrap()["object"]["data"]["n"], number.to_string());
    }
    let mut seen: Vec<Value> = slow.collect();
    assert!((1..10).contains(&seen.len()), "{}", seen.len());
    let rest = cluster.api.watch(&from(&seen.last().unwrap()["object"])).unwrap().take(44 - seen.len());
    seen.extend(rest);
    assert!(seen.iter().zip(0..).all(|(event, number)| event["object"]["data"]["n"] == format!("{number}")));
}
