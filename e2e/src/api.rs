//! The API, without async.

use std::path::Path;
use std::sync::LazyLock;

use drover_client::{Access, Client, Error};
use drover_schemas::names::JOB_LABEL;
use drover_schemas::{Allocation, AllocationPhase, Job, JobPhase, Node};
use http::Method;
use serde_json::Value;
use tokio::runtime::Runtime;

use crate::eventually;

pub(crate) static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().expect("a runtime"));

#[derive(Clone)]
pub struct Api {
    pub access: Access,
    pub client: Client,
}

impl Api {
    pub const DEFAULT: &str = "/apis/drover.dev/v1/namespaces/default";

    pub fn from_kubeconfig(path: &Path) -> Self {
        Self::new(Access::from_kubeconfig(path).expect("the server's kubeconfig is valid"))
    }

    pub fn new(access: Access) -> Self {
        let _inside = RUNTIME.enter();
        Self { client: Client::new(access.clone()).expect("a client"), access }
    }

    pub fn with_token(&self, token: &str) -> Self {
        Self::new(Access { token: token.into(), ..self.access.clone() })
    }

    pub fn block_on<T>(&self, work: impl Future<Output = T>) -> T {
        RUNTIME.block_on(work)
    }

    /// A path that does not start with a slash is within the namespace `default` of `drover.dev/v1`.
    pub fn try_call(&self, method: Method, path: &str, body: &Value) -> Result<Value, Error> {
        let path = if path.starts_with('/') { path.to_owned() } else { format!("{}/{path}", Self::DEFAULT) };
        self.block_on(self.client.fetch(Client::request(method, &path, Some(body).filter(|body| !body.is_null()))?))
    }

    /// The code and the text of the answer to any bytes.
    pub fn send(&self, method: Method, path: &str, content_type: &str, body: &[u8]) -> (u16, String) {
        use http_body_util::{BodyExt, Full};
        let body = Full::from(body.to_vec()).map_err(|never| match never {}).boxed_unsync();
        let request = http::Request::builder().method(method).uri(path).header("content-type", content_type).body(body);
        self.block_on(async {
            match self.client.send(request.expect("a request")).await {
                Ok(response) => {
                    let (code, body) = (response.status().as_u16(), response.collect().await.expect("a whole body"));
                    (code, String::from_utf8_lossy(&body.to_bytes()).into_owned())
                }
                Err(error) => (error.code().unwrap_or(0), error.to_string()),
            }
        })
    }

    #[track_caller]
    pub fn call(&self, method: Method, path: &str, body: &Value) -> Value {
        match self.try_call(method.clone(), path, body) {
            Ok(answer) => answer,
            Err(error) => panic!("{method} {path}: {error}"),
        }
    }

    /// The code and the message of a request that must be refused.
    #[track_caller]
    pub fn refusal(&self, method: Method, path: &str, body: &Value) -> (u16, String) {
        match self.try_call(method.clone(), path, body) {
            Err(Error::Refused(status)) => (status.code, status.message),
            other => panic!("{method} {path} was not refused: {other:?}"),
        }
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        self.call(Method::GET, path, &Value::Null)
    }

    #[track_caller]
    pub fn exists(&self, path: &str) -> bool {
        let answer = self.try_call(Method::GET, path, &Value::Null);
        assert!(answer.as_ref().err().is_none_or(|error| error.code() == Some(404)), "GET {path}: {answer:?}");
        answer.is_ok()
    }

    #[track_caller]
    pub fn items(&self, path: &str) -> Vec<Value> {
        serde_json::from_value(self.get(path)["items"].take()).expect("a list has items")
    }

    pub fn job(&self, name: &str) -> Job {
        serde_json::from_value(self.get(&format!("jobs/{name}"))).expect("a job")
    }

    pub fn node(&self, name: &str) -> Node {
        serde_json::from_value(self.get(&format!("/apis/drover.dev/v1/nodes/{name}"))).expect("a node")
    }

    /// By slot, and then from old to new.
    pub fn allocations(&self, job: &str) -> Vec<Allocation> {
        let items = self.items(&format!("allocations?labelSelector={JOB_LABEL}%3D{job}"));
        let mut allocations: Vec<Allocation> = serde_json::from_value(items.into()).expect("allocations");
        allocations.sort_by_key(|it| (it.spec.group.name.clone(), it.spec.index, it.spec.serial));
        allocations
    }

    pub fn running(&self, job: &str) -> Vec<Allocation> {
        self.allocations(job).into_iter().filter(|it| it.status.phase == AllocationPhase::Running).collect()
    }

    /// Of the tasks that are reported as running, in the order of [`Api::allocations`].
    pub fn pids(&self, job: &str) -> Vec<u32> {
        self.running(job).iter().flat_map(|it| &it.status.tasks).filter_map(|task| task.pid).collect()
    }

    /// Waits for a status of the job's present spec that passes `test`.
    #[track_caller]
    pub fn await_job(&self, name: &str, what: &str, test: impl Fn(&Job) -> bool) -> Job {
        let is_current = |job: &Job| Some(job.status.observed_generation) == job.metadata.generation;
        eventually(&format!("job {name} {what}"), || Some(self.job(name)).filter(|job| is_current(job) && test(job)))
    }

    #[track_caller]
    pub fn await_phase(&self, name: &str, phase: JobPhase) -> Job {
        self.await_job(name, &format!("is {phase:?}"), |job| job.status.phase == phase)
    }

    #[track_caller]
    pub fn await_allocation(&self, job: &str, what: &str, test: impl Fn(&Allocation) -> bool) -> Allocation {
        eventually(&format!("an allocation of {job} {what}"), || self.allocations(job).into_iter().find(&test))
    }
}
