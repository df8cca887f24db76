//! Pulls images, and remembers which it has pulled. No other image is ever removed.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use bollard::auth::DockerCredentials;
use bollard::query_parameters::{CreateImageOptions, ImportImageOptions, RemoveImageOptions};
use drover_schemas::{TaskConfig, Time};
use futures::TryStreamExt;
use tokio::sync::Mutex;

use super::{Failure, is_missing};
use crate::driver::{Progress, Report, RunSpec, SetupStep};
use crate::housekeeping::Limits;
use crate::setup::LOCAL_DIR;
use crate::state::{blocking, file};

/// Each report of progress is a write to the server.
const REPORT_EVERY: Duration = Duration::from_secs(2);

pub(super) struct Images {
    path: PathBuf,
    /// When each was last in use, by its reference.
    pulled: Mutex<BTreeMap<String, Time>>,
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
        Self { pulled: Mutex::new(file::read(&path).ok().flatten().unwrap_or_default()), path }
    }

    /// Returns the image's full reference.
    pub async fn ensure(
        &self,
        docker: &bollard::Docker,
        config: &TaskConfig,
        report: Report<'_>,
    ) -> Result<String, Failure> {
        let image = reference(config.image.as_deref().unwrap_or_default()).map_err(Failure::Refused)?;
        self.pulled.lock().await.entry(image.clone()).and_modify(|used| *used = Time::now());
        let is_present = match docker.inspect_image(&image).await {
            Err(error) if is_missing(&error) => false,
            other => other.map(|_| true)?,
        };
        if !is_present || config.force_pull {
            pull(docker, &image, config, report)
                .await
                .map_err(|failure| failure.within(&format!("cannot pull {image}")))?;
        }
        if !is_present {
            self.edit(|pulled| _ = pulled.insert(image.clone(), Time::now())).await;
        }
        Ok(image)
    }

    /// `in_use` has the images of all containers, ours or not.
    pub async fn collect(&self, docker: &bollard::Docker, in_use: &HashSet<String>, limits: Limits) {
        let mut unused = Vec::new();
        for (image, used) in self.pulled.lock().await.iter_mut() {
            if in_use.contains(image) { *used = Time::now() } else { unused.push((*used, image.clone())) }
        }
        for image in limits.surplus(unused) {
            // Without force, so Docker refuses one that has just come into use.
            if docker
                .remove_image(&image, None::<RemoveImageOptions>, None)
                .await
                .err()
                .is_none_or(|error| is_missing(&error))
            {
                self.edit(|pulled| _ = pulled.remove(&image)).await;
            }
        }
    }

    async fn edit(&self, edit: impl FnOnce(&mut BTreeMap<String, Time>)) {
        let mut pulled = self.pulled.lock().await;
        edit(&mut pulled);
        let (path, copy) = (self.path.clone(), pulled.clone());
        // If it is lost, an image stays for good, which harms nothing but space.
        let _ = blocking(move || file::write_atomically(&path, &copy)).await;
    }
}

/// Has Docker read the archive that the task names, if it names one.
pub(super) async fn load(docker: &bollard::Docker, spec: &RunSpec, report: Report<'_>) -> Result<(), Failure> {
    let Some(name) = &spec.task.config.load else { return Ok(()) };
    report(Progress::Step(SetupStep::new("PullingImage", format!("loading {name}"))));
    let file = tokio::fs::File::open(spec.work_dir.join(LOCAL_DIR).join(&**name)).await;
    let file = file.map_err(|error| Failure::Refused(format!("cannot read local/{name}: {error}")))?;
    let content = bollard::body_try_stream(tokio_util::io::ReaderStream::new(file));
    let loaded = docker.import_image(ImportImageOptions::default(), content, None).try_for_each(async |_| Ok(())).await;
    loaded.map_err(|error| Failure::from(error).within(&format!("cannot load {name}")))
}

async fn pull(docker: &bollard::Docker, image: &str, config: &TaskConfig, report: Report<'_>) -> Result<(), Failure> {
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
    while let Some(event) = events.try_next().await? {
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
