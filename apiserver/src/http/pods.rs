//! Allocations as read-only Pods, since `kubectl` has logs and exec for those alone.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::FromRequestParts;
use axum::extract::ws::{CloseFrame, Message, WebSocket, WebSocketUpgrade, close_code};
use axum::response::Response;
use bytes::Bytes;
use drover_client::{Frame, stream_body};
use drover_schemas::{Allocation, AllocationPhase, Task, TaskState};
use futures::channel::mpsc;
use futures::{SinkExt, StreamExt, TryStreamExt};
use http::Uri;
use serde::Deserialize;
use serde_json::{Value, json};

use super::nodes;
use super::query::{Flag, parameters};
use super::request::Request;
use super::route::{Target, TaskService};
use crate::error::ApiError;

const EXEC_PROTOCOL: &str = "v5.channel.k8s.io";
const CLOSE_WITHIN: Duration = Duration::from_secs(2);
const LONGEST_MESSAGE: usize = 1 << 20;

pub(super) fn of(allocation: &Value) -> Value {
    let Allocation { mut metadata, spec, status, .. } = Allocation::deserialize(allocation).unwrap_or_default();
    if let Some(main) = spec.group.tasks.iter().find(|task| task.lifecycle.is_none()) {
        metadata
            .annotations
            .get_or_insert_default()
            .insert("kubectl.kubernetes.io/default-container".into(), main.name.clone());
    }
    let image = |task: &Task| task.config.image.as_deref().unwrap_or(task.driver.name()).to_owned();
    let container = |task: &Task| json!({"name": task.name, "image": image(task), "resources": {"requests": {"cpu": task.reserved().cpu, "memory": task.reserved().memory.0.to_string()}}});
    let of_task = |task: &Task| {
        let known = status.tasks.iter().find(|known| known.name == task.name).cloned().unwrap_or_default();
        let state = match known.state {
            TaskState::Pending => json!({"waiting": {"reason": status.reason}}),
            TaskState::Running => json!({"running": {}}),
            ended => json!({"terminated": {"reason": ended, "exitCode": known.exit_code.unwrap_or(0)}}),
        };
        let is_ready = known.state == TaskState::Running && (spec.job_type.is_finite() || status.healthy == Some(true));
        json!({"name": task.name, "image": image(task), "imageID": "", "ready": is_ready, "restartCount": known.restarts.min(i32::MAX.cast_unsigned()), "state": state})
    };
    let phase = match status.phase {
        AllocationPhase::Pending => "Pending",
        AllocationPhase::Running => "Running",
        AllocationPhase::Complete => "Succeeded",
        AllocationPhase::Failed | AllocationPhase::Lost => "Failed",
    };
    let tasks = || spec.group.tasks.iter();
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": metadata,
        "spec": {"nodeName": spec.node_name, "containers": tasks().map(container).collect::<Value>()},
        "status": {"phase": phase, "reason": status.reason, "message": status.message, "containerStatuses": tasks().map(of_task).collect::<Value>()},
    })
}

/// Makes the request one for the allocation's own route, which another server may have to serve.
fn translate(uri: &Uri, target: &Target, route: &str, kept: &[&str]) -> Result<Uri, ApiError> {
    let mut pairs: Vec<(String, String)> = parameters(uri)?;
    pairs.retain(|(name, _)| name == "container" || kept.contains(&&**name));
    pairs.iter_mut().filter(|(name, _)| name == "container").for_each(|(name, _)| *name = "task".into());
    pairs.retain(|(name, value)| name != "stream" || value != "All");
    for (name, value) in pairs.iter_mut().filter(|(name, _)| ["follow", "previous", "timestamps"].contains(&&**name)) {
        let Flag(is_set) =
            value.clone().try_into().map_err(|cause| ApiError::bad_request(format!("{name}: {cause}")))?;
        *value = is_set.to_string();
    }
    let (Target { kind, namespace, name }, query) =
        (target, serde_urlencoded::to_string(pairs).map_err(ApiError::bad_request)?);
    let path = format!("{}/namespaces/{namespace}/{}/{name}/{route}?{query}", kind.api_root(), kind.plural);
    path.parse().map_err(ApiError::bad_request)
}

pub(super) async fn log(request: &Arc<Request>, target: &Target) -> Result<Response, ApiError> {
    let kept = ["follow", "tailLines", "previous", "timestamps", "sinceSeconds", "sinceTime", "limitBytes", "stream"];
    let uri = translate(&request.head.uri, target, "log", &kept)?;
    nodes::call(request, target, TaskService::Log, &uri, Body::empty()).await
}

pub(super) async fn exec(request: Arc<Request>, target: Target) -> Result<Response, ApiError> {
    let mut head = request.head.clone();
    let upgrade =
        WebSocketUpgrade::from_request_parts(&mut head, &()).await.ok().map(|it| it.protocols([EXEC_PROTOCOL]));
    let upgrade = upgrade.filter(|upgrade| upgrade.selected_protocol().is_some());
    let upgrade = upgrade
        .ok_or_else(|| ApiError::bad_request(format!("exec needs a WebSocket with the subprotocol {EXEC_PROTOCOL}")))?;
    let asked: Vec<(String, String)> = parameters(&head.uri)?;
    let has = |wanted: &str| {
        asked.iter().any(|(name, value)| name == wanted && ["true", "1"].contains(&&*value.to_lowercase()))
    };
    let has_input = has("stdin") || has("tty");
    let uri = translate(&head.uri, &target, "exec", &["command", "tty"])?;
    Ok(upgrade.max_message_size(LONGEST_MESSAGE).on_upgrade(move |socket| async move {
        let (mut input, frames) = mpsc::channel(1);
        if !has_input {
            let _ = input.try_send(Frame::StdinClosed);
        }
        let answer = nodes::call(&request, &target, TaskService::Exec, &uri, Body::new(Frame::body(frames))).await;
        converse(socket, input, answer.map(Response::into_body)).await;
    }))
}

/// A failure goes through the socket too, since kubectl would take a refused upgrade for an old server.
async fn converse(socket: WebSocket, mut input: mpsc::Sender<Frame>, answer: Result<Body, ApiError>) {
    let (mut to_client, mut from_client) = socket.split();
    let feed = async {
        while let Some(Ok(message)) = from_client.next().await {
            if let Message::Binary(bytes) = message
                && let Some(frame) = frame_of(bytes)
            {
                let _ = input.send(frame).await;
            }
        }
    };
    let on = |channel: u8, data: &[u8]| Message::Binary([&[channel], data].concat().into());
    let relay = async {
        let mut outcome = Err("the connection to the node's agent broke".to_owned());
        match answer {
            Err(error) => outcome = Err(error.message),
            Ok(body) => {
                let mut frames = Frame::read(stream_body(body.into_data_stream().map_err(std::io::Error::other)));
                while let Some(frame) = frames.next().await {
                    match frame {
                        Frame::Stdout(data) => to_client.send(on(1, &data)).await?,
                        Frame::Stderr(data) => to_client.send(on(2, &data)).await?,
                        Frame::End(end) => {
                            outcome = end;
                            break;
                        }
                        _ => {}
                    }
                }
            }
        }
        to_client.send(on(3, status_of(outcome).to_string().as_bytes())).await?;
        to_client.send(Message::Close(Some(CloseFrame { code: close_code::NORMAL, reason: "".into() }))).await?;
        // Closing with input unread would reset the connection, and could take the status with it.
        tokio::time::sleep(CLOSE_WITHIN).await;
        Ok::<_, axum::Error>(())
    };
    tokio::select! {
        () = feed => {}
        _ = relay => {}
    }
}

fn frame_of(message: Bytes) -> Option<Frame> {
    let size = |field: &str| serde_json::from_slice::<Value>(&message[1..]).ok()?[field].as_u64()?.try_into().ok();
    match message.first()? {
        0 => Some(Frame::Stdin(message.slice(1..))),
        4 => Some(Frame::Resize(size("Width")?, size("Height")?)),
        255 => (message[1..] == [0]).then_some(Frame::StdinClosed),
        _ => None,
    }
}

fn status_of(outcome: Result<i32, String>) -> Value {
    match outcome {
        Ok(0) => json!({"metadata": {}, "status": "Success"}),
        Ok(code) => json!({
            "metadata": {},
            "status": "Failure",
            "reason": "NonZeroExitCode",
            "message": format!("command terminated with exit code {code}"),
            "details": {"causes": [{"reason": "ExitCode", "message": code.to_string()}]},
        }),
        Err(cause) => json!({"metadata": {}, "status": "Failure", "message": cause}),
    }
}
