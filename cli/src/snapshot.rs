//! `drover snapshot`: save and restore.

use std::path::Path;

use anyhow::{Result, anyhow, bail};
use drover_apiserver::snapshot::{self, Header, Restore};
use drover_client::{Client, files};
use drover_schemas::protocol::SNAPSHOT_PATH;
use http::Method;
use http_body_util::BodyExt;

use crate::args::{RestoreArgs, SnapshotCommand};
use crate::connect::Target;
use crate::output;

pub(crate) async fn run(target: &Target, command: SnapshotCommand) -> Result<()> {
    match command {
        SnapshotCommand::Save { file } => save(target, &file).await,
        SnapshotCommand::Restore(args) => {
            let RestoreArgs { file, data_dir, key_file, hold, etcd } = *args;
            let file = if file == Path::new("-") { "/dev/stdin".into() } else { file };
            let restore = Restore { file, data_dir, key_file, etcd: etcd.into(), hold };
            say!("restored {}", describe(&restore.run().await?))?;
            note!(
                "Start a server on {}. Its controllers wait up to {hold} for the agents to report.",
                restore.data_dir.display()
            );
            Ok(())
        }
    }
}

/// The file appears only once it is whole and verified, so a failure leaves an earlier backup of that name alone.
async fn save(target: &Target, file: &Path) -> Result<()> {
    let is_piped = file == Path::new("-");
    if !is_piped && file.symlink_metadata().is_ok_and(|found| !found.is_file()) {
        bail!("{} is not a plain file; name one, or - for standard output", file.display());
    }
    let response = target.connect()?.send(Client::request(Method::GET, SNAPSHOT_PATH, None::<&()>)?).await?;
    let content = response.into_body().collect().await?.to_bytes();
    let (header, _) = snapshot::read(content.clone()).map_err(|cause| anyhow!("what the server has sent {cause}"))?;
    if is_piped {
        return output::write(&content);
    }
    files::write_durably(file, &content)?;
    note!("Restoring it needs the server's cluster-key. Keep a copy of that, in another place.");
    say!("saved {}: {}", file.display(), describe(&header))
}

fn describe(Header { entries, version, taken_at, .. }: &Header) -> String {
    format!("{entries} entries of version {version}, as of {taken_at}")
}
