//! Pulls and loads images, and remembers which it has brought or replaced. No other image is ever removed.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use bollard::auth::DockerCredentials;
use bollard::models::{ImageConfig, ImageInspect};
use bollard::query_parameters::{CreateImageOptions, ImportImageOptions, ListContainersOptions, RemoveImageOptions};
use drover_client::WeakMap;
use drover_schemas::{TaskConfig, TaskEvent, Time};
use futures::TryStreamExt;
use tokio::sync::{Mutex, OwnedRwLockReadGuard, RwLock};

use super::{Failure, is_missing};
use crate::driver::{Progress, Report, RunSpec, SetupStep};
use crate::housekeeping::Limits;
use crate::setup::LOCAL_DIR;
use crate::state::{blocking, file};

/// Each report of progress is a write to the server.
const REPORT_EVERY: Duration = Duration::from_secs(2);
/// How long a registry may be silent, at first and during the download, before the image that the node has is used.
const ANSWER_WITHIN: Duration = Duration::from_secs(10);
const GO_ON_WITHIN: Duration = Duration::from_secs(60);

pub(super) struct Images {
    path: PathBuf,
    /// When each was last in use, by its `key`.
    pulled: Mutex<BTreeMap<String, Time>>,
    /// By name. Starts share one, and a removal has it alone.
    holds: WeakMap<RwLock<()>>,
}

/// An image that is not collected while this lives. Docker protects one only once its container has been created.
pub(super) struct Held {
    /// With its tag.
    pub name: String,
    _hold: OwnedRwLockReadGuard<()>,
}

/// A name moves from image to image, and an image can have names that others gave it, so it takes both to say what is ours.
fn key(id: &str, name: &str) -> String {
    format!("{id} {name}")
}

/// With its tag, since without one Docker would pull them all.
fn reference(image: &str) -> Result<String, String> {
    let is_plain = image.chars().all(|c| c.is_ascii_alphanumeric() || "-_.:/@[]".contains(c)) && !image.contains("..");
    let has_tag = image.rsplit('/').next().is_some_and(|last| last.contains(':'));
    is_plain
        .then(|| format!("{image}{}", if has_tag { "" } else { ":latest" }))
        .ok_or_else(|| format!("{image:?} is not the name of an image"))
}

impl Images {
    pub fn open(path: PathBuf) -> Self {
        Self {
            pulled: Mutex::new(file::read(&path).ok().flatten().unwrap_or_default()),
            path,
            holds: WeakMap::default(),
        }
    }

    /// Whether a container has ever been prepared with this data folder.
    pub async fn has_been_used(&self) -> bool {
        let path = self.path.clone();
        blocking(move || path.exists()).await.unwrap_or(true)
    }

    /// Has the task's image on the node. Returns it with its settings.
    pub async fn ensure(
        &self,
        docker: &bollard::Docker,
        spec: &RunSpec,
        report: Report<'_>,
    ) -> Result<(Held, ImageConfig), Failure> {
        let config = &spec.task.config;
        let name = reference(config.image.as_deref().unwrap_or_default()).map_err(Failure::Refused)?;
        let held = Held { _hold: self.holds.of(&name).read_owned().await, name: name.clone() };
        self.identify(docker).await?;
        if !self.has_been_used().await {
            self.edit(|_| ()).await;
        }
        let before = find(docker, &name).await?;
        if let Some(before) = &before {
            self.pulled.lock().await.entry(key(id_of(before), &name)).and_modify(|used| *used = Time::now());
        }
        load(docker, spec, report).await?;
        let present = if config.load.is_some() { find(docker, &name).await? } else { before.clone() };
        match present.filter(|_| !config.force_pull) {
            None => {
                let pulled = pull(docker, &name, config, false, report).await;
                pulled.map_err(|failure| failure.within(&format!("cannot pull {name}")))?;
            }
            Some(present) if config.load.is_none() && may_have_moved(&name, &present) => {
                if let Err(cause) = pull(docker, &name, config, true, report).await {
                    let message = format!("the node's own copy of {name} is used: {cause}");
                    report(Progress::notice(TaskEvent::PULL_FAILED, message));
                }
            }
            Some(present) if config.load.is_none() => return Ok((held, present.config.unwrap_or_default())),
            Some(_) => {}
        }
        let after = find(docker, &name).await?;
        let after = after.ok_or_else(|| Failure::Unavailable(format!("{name} was removed as soon as it had come")))?;
        if before.as_ref().map(id_of) != Some(id_of(&after)) {
            self.edit(|pulled| record(pulled, &name, before.as_ref(), &after)).await;
        }
        Ok((held, after.config.unwrap_or_default()))
    }

    /// Gives its id to each entry that has only a name, as the first release wrote them.
    async fn identify(&self, docker: &bollard::Docker) -> Result<(), Failure> {
        let names = Vec::from_iter(self.pulled.lock().await.keys().filter(|key| !key.contains(' ')).cloned());
        for name in names {
            let identified = find(docker, &name).await?.map(|image| key(id_of(&image), &name));
            self.edit(|pulled| {
                let used = pulled.remove(&name);
                pulled.extend(identified.zip(used));
            })
            .await;
        }
        Ok(())
    }

    /// `in_use` has the ids of the images of all containers, ours or not.
    pub async fn collect(
        &self,
        docker: &bollard::Docker,
        in_use: &HashSet<String>,
        limits: Limits,
    ) -> Result<(), Failure> {
        self.identify(docker).await?;
        let mut unused = Vec::new();
        for (key, used) in self.pulled.lock().await.iter_mut() {
            let is_used = key.split_once(' ').is_some_and(|(id, _)| in_use.contains(id));
            if is_used { *used = Time::now() } else { unused.push((*used, key.clone())) }
        }
        for key in limits.surplus(unused) {
            if let Some((id, name)) = key.split_once(' ')
                && let Ok(_alone) = self.holds.of(name).try_write_owned()
                && has_containers(docker, id).await.is_ok_and(|is_used| !is_used)
                && remove(docker, id, name).await.is_ok()
            {
                self.edit(|pulled| _ = pulled.remove(&key)).await;
            }
        }
        Ok(())
    }

    async fn edit(&self, edit: impl FnOnce(&mut BTreeMap<String, Time>)) {
        let mut pulled = self.pulled.lock().await;
        edit(&mut pulled);
        let (path, copy) = (self.path.clone(), pulled.clone());
        // If it is lost, an image stays for good, which harms nothing but space.
        let _ = blocking(move || file::write_durably(&path, &copy)).await;
    }
}

pub(super) async fn find(docker: &bollard::Docker, name: &str) -> Result<Option<ImageInspect>, Failure> {
    match docker.inspect_image(name).await {
        Err(error) if is_missing(&error) => Ok(None),
        other => Ok(Some(other?)),
    }
}

fn id_of(image: &ImageInspect) -> &str {
    image.id.as_deref().unwrap_or_default()
}

fn is_from_registry(image: &ImageInspect) -> bool {
    image.repo_digests.as_ref().is_some_and(|digests| !digests.is_empty())
}

/// An image that was built on the node under a bare name must not give way to a stranger's from Docker Hub.
fn may_have_moved(name: &str, present: &ImageInspect) -> bool {
    let names_registry = name.split_once('/').is_some_and(|(host, _)| host.contains(['.', ':']) || host == "localhost");
    name.ends_with(":latest") && (names_registry || is_from_registry(present))
}

/// Notes that the agent has moved `name` from one image to another.
fn record(pulled: &mut BTreeMap<String, Time>, name: &str, before: Option<&ImageInspect>, after: &ImageInspect) {
    let ours = match before {
        // The name is somebody else's, and stays. The image that has lost it can go, if its registry still has it.
        Some(before) if !pulled.contains_key(&key(id_of(before), name)) => {
            Some(before).filter(|it| is_from_registry(it))
        }
        _ => Some(after),
    };
    pulled.extend(ours.map(|image| (key(id_of(image), name), Time::now())));
}

/// One may have been created since the sweep began, and Docker would take a name off its image all the same.
async fn has_containers(docker: &bollard::Docker, id: &str) -> Result<bool, Failure> {
    let filters = Some([("ancestor".into(), vec![id.into()])].into());
    Ok(!docker
        .list_containers(Some(ListContainersOptions { all: true, filters, ..Default::default() }))
        .await?
        .is_empty())
}

/// Takes our name off the image, or removes an image that has no name left. One that somebody else has named stays.
async fn remove(docker: &bollard::Docker, id: &str, name: &str) -> Result<(), Failure> {
    let target = match find(docker, id).await? {
        Some(_) if find(docker, name).await?.is_some_and(|named| id_of(&named) == id) => name,
        Some(image) if image.repo_tags.as_ref().is_none_or(Vec::is_empty) => id,
        _ => return Ok(()),
    };
    // Without force, so Docker refuses one that has just come into use.
    Ok(docker.remove_image(target, None::<RemoveImageOptions>, None).await.map(drop)?)
}

/// Has Docker read the archive that the task names, if it names one.
async fn load(docker: &bollard::Docker, spec: &RunSpec, report: Report<'_>) -> Result<(), Failure> {
    let Some(name) = &spec.task.config.load else { return Ok(()) };
    report(Progress::Step(SetupStep::new("PullingImage", format!("loading {name}"))));
    let file = tokio::fs::File::open(spec.work_dir.join(LOCAL_DIR).join(&**name)).await;
    let file = file.map_err(|error| Failure::Refused(format!("cannot read local/{name}: {error}")))?;
    let content = bollard::body_try_stream(tokio_util::io::ReaderStream::new(file));
    let loaded = docker.import_image(ImportImageOptions::default(), content, None).try_for_each(async |_| Ok(())).await;
    loaded.map_err(|error| Failure::from(error).within(&format!("cannot load {name}")))
}

/// Unless it `is_optional`, only the run's deadline bounds it.
async fn pull(
    docker: &bollard::Docker,
    image: &str,
    config: &TaskConfig,
    is_optional: bool,
    report: Report<'_>,
) -> Result<(), Failure> {
    let tell =
        |detail: &str| report(Progress::Step(SetupStep::new("PullingImage", format!("pulling {image}{detail}"))));
    tell("");
    let credentials = config.auth.clone().map(|auth| DockerCredentials {
        username: Some(auth.username.0),
        password: Some(auth.password.0),
        ..DockerCredentials::default()
    });
    let options = CreateImageOptions { from_image: Some(image.into()), ..CreateImageOptions::default() };
    let (mut events, mut layers, mut told) =
        (docker.create_image(Some(options), None, credentials), HashMap::new(), Instant::now());
    let (mut patience, silent) = (ANSWER_WITHIN, |_| Failure::Refused("its registry does not answer".into()));
    while let Some(event) = match is_optional {
        true => tokio::time::timeout(patience, events.try_next()).await.map_err(silent)??,
        false => events.try_next().await?,
    } {
        patience = GO_ON_WITHIN;
        if let (Some("Downloading"), Some(layer), Some(detail)) =
            (event.status.as_deref(), event.id, event.progress_detail)
        {
            layers.insert(layer, [detail.current, detail.total].map(|bytes| bytes.unwrap_or(0) as f64 / 1e6));
        }
        if told.elapsed() >= REPORT_EVERY && !layers.is_empty() {
            let [done, total] = [0, 1].map(|which| layers.values().map(|sizes| sizes[which]).sum::<f64>());
            tell(&format!(": {done:.1} of {total:.1} MB"));
            told = Instant::now();
        }
    }
    Ok(())
}
