//! Answers the calls that heartbeats bring: logs, exec, usage, and what the agent tells of itself.

use bytes::Bytes;
use drover_client::{Body, Client, Deadlines, Error, Frame, Response, stream_body};
use drover_schemas::protocol::{
    AllocationLog, Call, CallOutcome, CallRequest, ExecOptions, LOG_VERSION, LogLevel, LogOptions, LogSearch,
};
use drover_schemas::{Task, TaskState, TaskStatus, names};
use drover_telemetry::{Bundle, log};
use futures::{StreamExt, stream};
use http::Method;
use serde_json::json;
use tokio::sync::{mpsc, watch};

use crate::driver::{NOT_RUNNING, RunId, Terminal};
use crate::logs::{LogFiles, Reader, RunState, kept};
use crate::runner::Published;
use crate::session::Session;
use crate::state::{blocking, is_safe_uid};
use crate::{environment, insight};

/// How many pieces of a command's output wait for the client before the command has to.
const OUTPUT_QUEUE: usize = 16;

struct Answer<'a> {
    session: &'a Session,
    call: &'a Call,
}

pub(crate) async fn answer(session: &Session, call: Call) -> Result<(), Error> {
    let answer = Answer { session, call: &call };
    let of_node = match &call.request {
        CallRequest::Logs(options) => return answer.logs(options.clone()).await.map(drop),
        CallRequest::NodeUsage => Some(Ok(json!(insight::usage(session).await).to_string())),
        CallRequest::Metrics => Some(Ok(insight::metrics(session).await)),
        CallRequest::Debug => Some(Ok(Bundle::of_process().to_json())),
        CallRequest::LogLevel(LogLevel { level }) => {
            Some(log::adjust(level.as_deref()).map(|level| json!(LogLevel { level: Some(level) }).to_string()))
        }
        CallRequest::Exec(_) | CallRequest::Usage => None,
    };
    if let Some(text) = of_node {
        return answer.post(text.map(whole)).await.map(drop);
    }
    let Some(published) = session.allocations.published(&call.allocation) else {
        return answer.post(Err(answer.lacks_allocation())).await.map(drop);
    };
    let body = match (&call.request, answer.running(&published)) {
        (_, None) => Err(NOT_RUNNING.into()),
        (CallRequest::Exec(options), Some((id, task))) => {
            return answer.exec(id, &task, options.clone(), published).await;
        }
        (_, Some((id, task))) => {
            session.host.drivers.get(task.driver).usage(id).await.map(|usage| whole(json!(usage).to_string()))
        }
    };
    answer.post(body).await.map(drop)
}

fn whole(text: String) -> Body {
    stream_body(stream::iter([Ok(Bytes::from(text))]))
}

fn run_state(Published { status, runs, .. }: &Published, task: &str) -> RunState {
    let has_run = |it: &TaskStatus| it.restarts > 0 || it.exit_code.is_some();
    match status.tasks.iter().any(|it| it.name == task && it.state == TaskState::Pending && has_run(it)) {
        true => RunState::Restarting(runs.get(task).copied()),
        false => RunState::Current,
    }
}

impl Answer<'_> {
    fn running(&self, published: &watch::Receiver<Published>) -> Option<(RunId, Task)> {
        let (Published { allocation, status, runs, .. }, Call { allocation: uid, task, .. }) =
            (&*published.borrow(), self.call);
        status.tasks.iter().find(|it| it.name == *task && it.state == TaskState::Running)?;
        let id = RunId {
            allocation: uid.clone(),
            task: task.clone(),
            number: *runs.get(task)?,
            dir: self.session.host.dir.runs(uid),
        };
        Some((id, allocation.spec.group.tasks.iter().find(|it| it.name == *task)?.clone()))
    }

    fn lacks_allocation(&self) -> String {
        format!("node {} does not have this allocation", self.session.host.credential.node)
    }

    async fn logs(&self, options: LogOptions) -> Result<Response, Error> {
        let Call { allocation: uid, task, search, .. } = self.call;
        if let Some(search) = search {
            return self.post(self.search(search.clone()).await).await;
        }
        let (dir, published) = (&self.session.host.dir, self.session.allocations.published(uid));
        // The server has checked these. They are checked again where they become paths.
        if !is_safe_uid(uid) || names::part_name(task).is_err() {
            return self.post(Err(self.lacks_allocation())).await;
        }
        let (kept, is_known) = (kept::folder(dir, uid), published.is_some());
        let files = LogFiles::new(&dir.runs(uid), task).or_kept_in(kept.clone());
        let state = published.as_ref().map_or(RunState::Current, |published| run_state(&published.borrow(), task));
        let (work, is_final) =
            (dir.work(uid), published.as_ref().is_some_and(|it| it.borrow().status.phase.is_final()));
        let open = move || {
            // In this order, since the logs move before the work folder goes.
            let (has_folder, is_kept) = (work.exists(), kept.exists());
            let state = if is_final && !has_folder && !is_kept { RunState::Removed } else { state };
            (is_known || is_kept).then(|| Reader::open(files, options, state))
        };
        let reader = match blocking(open).await {
            Ok(Some(Ok(reader))) => reader,
            Ok(Some(Err(refusal))) => {
                let outcome = CallOutcome { error: Some(refusal.to_string()), is_bad_request: true, log_version: None };
                return self.send(outcome, None).await;
            }
            Ok(None) => return self.post(Err(self.lacks_allocation())).await,
            Err(error) => return self.post(Err(error.to_string())).await,
        };
        let name = task.clone();
        let is_over = move || {
            let is_going = |state: TaskState| matches!(state, TaskState::Pending | TaskState::Running);
            published.as_ref().is_none_or(|published| {
                published.has_changed().is_err()
                    || published.borrow().status.tasks.iter().any(|task| task.name == name && !is_going(task.state))
            })
        };
        let outcome = CallOutcome { log_version: Some(LOG_VERSION), ..CallOutcome::default() };
        self.send(outcome, Some(stream_body(reader.stream(is_over)))).await
    }

    /// It includes the allocations that the agent still has, since the server may just have collected one of them.
    async fn search(&self, search: LogSearch) -> Result<Body, String> {
        let started = self.session.allocations.all_published().into_values().filter_map(|published| {
            let Published { allocation, status, .. } = &*published.borrow();
            let is_in_namespace = allocation.metadata.namespace.as_ref() == Some(&search.namespace);
            (status.acknowledged && is_in_namespace).then(|| allocation.clone())
        });
        let (started, dir): (Vec<_>, _) = (started.collect(), self.session.host.dir.clone());
        let look = move || {
            // Listed before the kept ones are, since an allocation's logs move there before its folder goes.
            let with_folders = dir.with_folders();
            let started = started.iter().map(|allocation| AllocationLog::from(&**allocation));
            let mut found = kept::search(&dir, &search);
            found.extend(started.filter(|log| search.matches(log) && with_folders.contains(&log.uid)));
            json!(found).to_string()
        };
        blocking(look).await.map(whole).map_err(|error| error.to_string())
    }

    async fn post(&self, answer: Result<Body, String>) -> Result<Response, Error> {
        self.send(CallOutcome { error: answer.as_ref().err().cloned(), ..CallOutcome::default() }, answer.ok()).await
    }

    async fn send(&self, outcome: CallOutcome, body: Option<Body>) -> Result<Response, Error> {
        let query = serde_urlencoded::to_string(outcome).unwrap_or_default();
        let path = self.session.path(&format!("/calls/{}?{query}", self.call.id));
        let mut request = Client::request(Method::POST, &path, None::<&()>)?;
        if let Some(body) = body {
            *request.body_mut() = body;
            request.extensions_mut().insert(Deadlines::UPLOAD);
        }
        self.session.client.send(request).await
    }

    async fn exec(
        &self,
        id: RunId,
        task: &Task,
        options: ExecOptions,
        mut published: watch::Receiver<Published>,
    ) -> Result<(), Error> {
        let (host, (output, mut frames)) = (&self.session.host, mpsc::channel(OUTPUT_QUEUE));
        let response = self.post(Ok(Frame::body(stream::poll_fn(move |context| frames.poll_recv(context))))).await?;
        let (mut input, driver) = (Frame::read(response.into_body()), host.drivers.get(task.driver));
        let Published { allocation, supplies, .. } = published.borrow().clone();
        let spec = environment::run_spec(
            host,
            &allocation,
            task,
            &supplies.map(|it| it.env_of(&task.name)).unwrap_or_default(),
        );
        // The input is read to its end here, so that the stream stays open until the client has the last frame.
        let (forward, mut forwarded) = mpsc::channel(1);
        let read = async move {
            while let Some(frame) = input.next().await {
                let _ = forward.send(frame).await;
            }
        };
        let run = async move {
            let terminal = Terminal {
                options,
                input: stream::poll_fn(move |context| forwarded.poll_recv(context)).boxed(),
                output: output.clone(),
            };
            let outcome = tokio::select! {
                outcome = async { driver.exec(id.clone(), spec?, terminal).await } => outcome,
                _ = published.wait_for(|shown| shown.runs.get(&id.task) != Some(&id.number)) => Err("the task has ended".into()),
                () = output.closed() => return,
            };
            let _ = output.send(Frame::End(outcome)).await;
        };
        tokio::join!(read, run);
        Ok(())
    }
}
