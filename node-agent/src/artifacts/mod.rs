//! Artifacts: downloads each, or takes it from the cache, verifies it, and unpacks it into its task's folder.

mod fetch;
mod unpack;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Read, Seek};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use drover_client::{WeakMap, files};
use drover_schemas::{
    Algorithm, Allocation, Artifact, Checksum, Driver, Duration, Memory, Task, Text, Time, short_hash,
};
use md5::{Digest, Md5};
use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256, SHA512};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use url::Url;

use self::fetch::Failure;
pub(crate) use self::fetch::is_link_local;
use crate::environment;
use crate::housekeeping::Limits;
use crate::runner::Host;
use crate::state::{DataDir, blocking};

const ATTEMPTS: u32 = 5;
const FIRST_PAUSE: Duration = Duration::millis(500);
const LONGEST_PAUSE: Duration = Duration::seconds(10);
const CACHE_DIR: &str = "artifacts";

#[derive(Clone, Copy, Default)]
pub struct ArtifactLimits {
    /// Of a download, and again of what it unpacks to.
    pub size: Memory,
    /// For one artifact, with all its attempts.
    pub time: Duration,
    pub allows_link_local: bool,
    pub allows_host_paths: bool,
}

#[derive(Default)]
pub(crate) struct Artifacts {
    limits: ArtifactLimits,
    /// By the file in the cache, so that allocations which start together share one download.
    turns: WeakMap<tokio::sync::Mutex<()>>,
}

impl Artifacts {
    pub fn new(limits: ArtifactLimits) -> Self {
        Self { limits, turns: WeakMap::default() }
    }
}

/// `say` is told each step. It can be repeated after a crash.
pub(crate) async fn provide(host: &Host, allocation: &Allocation, say: impl Fn(String)) -> Result<(), String> {
    for task in &allocation.spec.group.tasks {
        for artifact in &task.artifacts {
            // Its query may be a credential.
            let name = format!(
                "task {}: artifact {:.200}",
                task.name,
                artifact.source.split(['?', '#']).next().unwrap_or_default()
            );
            let say = |step: &str| say(format!("{name}: {step}"));
            let limit = host.artifacts.limits.time;
            let outcome = timeout(limit.into(), provide_one(host, allocation, task, artifact, say)).await;
            let late = |_| Err(format!("it takes longer than the agent's --artifact-timeout, {limit}"));
            outcome.unwrap_or_else(late).map_err(|cause| format!("{name}: {cause}"))?;
        }
    }
    Ok(())
}

async fn provide_one(
    host: &Host,
    allocation: &Allocation,
    task: &Task,
    artifact: &Artifact,
    say: impl Fn(&str),
) -> Result<(), String> {
    let (metadata, limits) = (&allocation.metadata, host.artifacts.limits);
    let uid = metadata.uid.as_deref().unwrap_or_default();
    let url = environment::expand(host, allocation, task, &artifact.source)?;
    let url = Url::parse(&url).map_err(|error| format!("it is not a URL: {error}"))?;
    // By namespace, since knowing a checksum gives no right to the content.
    let key = artifact.options.checksum.as_ref().map(|sum| short_hash(&(&metadata.namespace, sum)));
    let (draft, cached) = (host.dir.runs(uid).join("download"), key.map(|key| host.dir.0.join(CACHE_DIR).join(key)));
    say("downloading");
    let turn = host.artifacts.turns.of(&cached.as_ref().unwrap_or(&draft).to_string_lossy());
    let turn = turn.lock().await;
    let verified = |path: &Path| {
        let (path, checksum) = (path.to_owned(), artifact.checksum());
        async move { blocking(move || open_verified(&path, checksum?)).await.map_err(|error| error.to_string())? }
    };
    let file = match futures::future::OptionFuture::from(cached.as_deref().map(verified)).await {
        Some(Ok(file)) => file,
        _ => {
            let mut headers = artifact.headers.clone();
            for value in headers.values_mut() {
                value.0 = environment::expand_as_nomad(host, allocation, task, value)?;
            }
            match artifact.host_path() {
                Some(_) => copy(&url, &draft, limits).await?,
                None => download(&url, &headers, &draft, limits, &say).await?,
            }
            let file = verified(&draft).await;
            let kept = cached.filter(|_| file.is_ok());
            let _ = blocking(move || keep_or_remove(&draft, kept)).await;
            file?
        }
    };
    drop(turn);
    say("unpacking");
    // A guest writes to its disk.
    let artifact = Artifact { writable: artifact.writable || task.driver == Driver::Qemu, ..artifact.clone() };
    let (task_dir, abandoned) = (host.dir.work(uid).join(&task.name), CancellationToken::new());
    let _guard = abandoned.clone().drop_guard();
    let name = url.path_segments().and_then(Iterator::last).unwrap_or_default();
    let name = percent_encoding::percent_decode_str(name).decode_utf8_lossy().replace('/', "%2F");
    let work = move || unpack::into_task(file, &artifact, &name, &task_dir, limits.size, abandoned);
    blocking(work).await.flatten().map_err(|error| error.to_string())
}

async fn copy(url: &Url, into: &Path, limits: ArtifactLimits) -> Result<(), String> {
    limits.allows_host_paths.then_some(()).ok_or("a file of the node needs an agent with --allow-host-paths")?;
    let path = url.to_file_path().map_err(|()| "it is not a path")?;
    match tokio::fs::metadata(&path).await.map_err(|error| error.to_string())? {
        found if !found.is_file() => Err("it is no plain file".into()),
        found if found.len() > limits.size.0 => {
            Err(format!("it is larger than the agent's --artifact-max-size, {}", limits.size))
        }
        _ => tokio::fs::copy(path, into).await.map(drop).map_err(|error| error.to_string()),
    }
}

async fn download(
    url: &Url,
    headers: &BTreeMap<String, Text>,
    into: &Path,
    limits: ArtifactLimits,
    say: &impl Fn(&str),
) -> Result<(), String> {
    let mut failures = 0;
    loop {
        match fetch::download(url.clone(), headers, into, limits).await {
            Ok(()) => return Ok(()),
            Err(Failure::Passing(cause)) if failures + 1 < ATTEMPTS => {
                say(&format!("attempt {} of {ATTEMPTS} has failed: {cause}", failures + 1));
            }
            Err(Failure::Passing(cause) | Failure::Final(cause)) => {
                let _ = tokio::fs::remove_file(into).await;
                return Err(cause);
            }
        }
        sleep(FIRST_PAUSE.backed_off(failures, LONGEST_PAUSE).into()).await;
        failures += 1;
    }
}

/// What comes from the cache is verified each time too, so that a damaged file is only downloaded again.
fn open_verified(path: &Path, checksum: Option<Checksum>) -> Result<File, String> {
    let mut file = File::open(path).map_err(|error| error.to_string())?;
    let Some(Checksum { algorithm, digest }) = checksum else { return Ok(file) };
    let found = digest_of(&mut file, algorithm).map_err(|error| error.to_string())?;
    if found != digest {
        return Err(format!("its checksum is {}, and not {}", hex::encode(found), hex::encode(digest)));
    }
    let _ = file.set_modified(SystemTime::now());
    file.rewind().map(|()| file).map_err(|error| error.to_string())
}

fn digest_of(file: &mut File, algorithm: Algorithm) -> std::io::Result<Vec<u8>> {
    let mut sha = match algorithm {
        Algorithm::Md5 => None,
        Algorithm::Sha1 => Some(Context::new(&SHA1_FOR_LEGACY_USE_ONLY)),
        Algorithm::Sha256 => Some(Context::new(&SHA256)),
        Algorithm::Sha512 => Some(Context::new(&SHA512)),
    };
    let (mut md5, mut buffer) = (Md5::new(), vec![0; 64 << 10]);
    while let length @ 1.. = file.read(&mut buffer)? {
        sha.as_mut().map_or_else(|| md5.update(&buffer[..length]), |sha| sha.update(&buffer[..length]));
    }
    Ok(sha.map_or_else(|| md5.finalize().to_vec(), |sha| sha.finish().as_ref().into()))
}

fn keep_or_remove(draft: &Path, cached: Option<PathBuf>) {
    if let Some(cached) = cached {
        let _ = cached.parent().map(files::create_private_dir);
        let _ = std::fs::rename(draft, cached);
    }
    let _ = std::fs::remove_file(draft);
}

/// One that is in use is open, and so outlasts its name.
pub(crate) fn sweep(dir: &DataDir, limits: Limits) {
    let cache = dir.0.join(CACHE_DIR);
    let last_use = |entry: std::fs::DirEntry| {
        let time = jiff::Timestamp::try_from(entry.metadata().ok()?.modified().ok()?).ok()?;
        Some((Time::from(time), entry.file_name().into_string().ok()?))
    };
    let unused = cache.read_dir().into_iter().flatten().flatten().filter_map(last_use).collect();
    limits.surplus(unused).iter().for_each(|name| _ = std::fs::remove_file(cache.join(name)));
}
