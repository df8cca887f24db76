//! Decides who has a volume. Agents do the work that follows from its status, and report on that there.
//!
//! A claim is stored before its allocation mounts anything. It goes only once its agent has unmounted the volume, or an
//! operator vouches for that, and the volume is detached from the node. So no silence ever makes room for a second writer.

use drover_schemas::names::VOLUME_FINALIZER;
use drover_schemas::protocol::Verb;
use drover_schemas::{
    AllocationPhase, Attachment, AttachmentState, Desired, FolderState, PluginStatus, VolumeClaim, VolumeFolder,
    VolumePhase, VolumeStatus, VolumeType,
};
use serde_json::json;

use crate::view::{Named, NodeRecord, VolumeRecord};
use crate::{Plan, View};

pub(crate) fn plan(view: &View, name: &Named) -> Plan {
    let mut plan = Plan::default();
    let Some(volume) = view.volumes.get(name) else { return plan };
    // One that an operator has taken the volume from must not be taken back when its node returns.
    let is_released = |uid: &str| volume.status.claims.iter().any(|claim| claim.released && claim.uid == uid);
    for (allocation, _) in view.claimants(name).filter(|(it, _)| it.may_return() && is_released(&it.handle.uid)) {
        plan.push(allocation.handle.write(Verb::Patch, json!({"spec": {"desired": Desired::Stop}})));
    }
    let mut status = VolumeStatus { message: String::new(), ..volume.status.clone() };
    provide(view, volume, &mut status);
    follow_folder(view, name, &mut status);
    if plan.writes.is_empty() {
        let_go(&mut status);
    }
    if !volume.handle.deleting && status.phase == VolumePhase::Ready {
        grant(view, name, volume, &mut status);
    }
    // Such a server would refuse every change to the Volume. A record that exists is kept, since it guards the data.
    if view.has_earlier_server() && volume.status.folder.is_none() {
        status.folder = None;
    }
    let wait = waiting_for(view, volume, &status);
    if volume.handle.deleting && wait.is_none() {
        plan.writes
            .extend(volume.handle.has_finalizer(VOLUME_FINALIZER).then(|| volume.handle.release(VOLUME_FINALIZER)));
        return plan;
    }
    status.message = wait.unwrap_or(status.message);
    if status != volume.status {
        plan.push(volume.handle.swap(Verb::SetStatus, status));
    }
    plan
}

fn plugin_of<'a>(node: &'a NodeRecord, volume: &VolumeRecord) -> Option<&'a PluginStatus> {
    node.status.csi_plugins.get(volume.spec.plugin()).filter(|_| node.is_ready)
}

/// Makes it ready, or finds the node that can.
fn provide(view: &View, volume: &VolumeRecord, status: &mut VolumeStatus) {
    let (spec, is_pending) = (&volume.spec, status.phase == VolumePhase::Pending);
    if spec.kind == VolumeType::Host {
        status.phase = if is_pending { VolumePhase::Ready } else { status.phase };
        return;
    }
    if let Some(twin) = twin_of(view, volume).filter(|_| is_pending) {
        status.message = format!("the Volume {}/{} has the same externalId", twin.handle.namespace, twin.handle.name);
        return status.controller_node.clear();
    }
    // A node's word is not enough, since a controller may read the volume's credentials.
    let controls = |node: &&NodeRecord| {
        let mut plugins = view.tenants(&node.handle.name).flat_map(|(_, it)| it.template().group.plugins());
        plugin_of(node, volume).is_some_and(|plugin| plugin.controller)
            && plugins.any(|plugin| plugin.id == spec.plugin() && plugin.controls())
    };
    let controller =
        view.nodes.get(&status.controller_node).filter(controls).or_else(|| view.nodes.values().find(controls));
    status.controller_node = controller.map(|node| node.handle.name.clone()).unwrap_or_default();
    let stands_alone = |node| plugin_of(node, volume).is_some_and(|plugin| plugin.node && !plugin.needs_controller);
    if let Some(id) = spec.external_id.as_ref().filter(|_| is_pending && controller.is_none())
        && view.nodes.values().any(stands_alone)
    {
        (status.phase, status.external_id) = (VolumePhase::Ready, id.0.clone());
        status.context = spec.context.iter().map(|(key, value)| (key.clone(), value.0.clone())).collect();
    }
    let is_needed = status.phase == VolumePhase::Pending
        || status.attachments.iter().any(|it| it.state != AttachmentState::Attached);
    if controller.is_none() && is_needed {
        status.message = no_controller(volume);
    }
}

/// Sees to it that a host volume's folder counts as having existed once a task may have written to it, even where its
/// agent has not said so.
fn follow_folder(view: &View, name: &Named, status: &mut VolumeStatus) {
    let has_claim = |uid: &str| status.claims.iter().any(|claim| claim.uid == uid);
    let has_run =
        || view.claimants(name).any(|(it, _)| it.status.phase == AllocationPhase::Running && has_claim(&it.handle.uid));
    match status.folder_state() {
        None if status.node_name.is_empty() => {}
        Some(FolderState::New) if !has_run() => {}
        None | Some(FolderState::New) => {
            status.folder = Some(VolumeFolder { state: FolderState::Present, id: String::new() });
        }
        Some(FolderState::Missing) => status.message = format!("its data is missing on node {}", status.node_name),
        Some(FolderState::Present | FolderState::Abandoned) => {}
    }
}

fn no_controller(volume: &VolumeRecord) -> String {
    format!("waiting for a controller of the plugin {:?}", volume.spec.plugin())
}

/// Two objects for the same storage would each have a writer.
fn twin_of<'a>(view: &'a View, volume: &VolumeRecord) -> Option<&'a VolumeRecord> {
    let id = volume.spec.external_id.as_deref().filter(|_| volume.status.phase == VolumePhase::Pending)?;
    let is_older =
        |other: &VolumeRecord| (other.handle.created, &other.handle.uid) < (volume.handle.created, &volume.handle.uid);
    let has_it = |other: &VolumeRecord| {
        other.status.external_id == id || (other.spec.external_id.as_deref() == Some(id) && is_older(other))
    };
    view.volumes.values().find(|other| other.spec.plugin() == volume.spec.plugin() && has_it(other))
}

fn let_go(VolumeStatus { claims, attachments, .. }: &mut VolumeStatus) {
    let in_use: Vec<String> = claims.iter().filter(|claim| !claim.released).map(|claim| claim.node.clone()).collect();
    attachments.retain(|attachment| attachment.state != AttachmentState::Detached);
    for attachment in attachments.iter_mut().filter(|attachment| !in_use.contains(&attachment.node)) {
        attachment.state = AttachmentState::Detaching;
    }
    let is_leaving = |node: &String| !in_use.contains(node) && attachments.iter().any(|it| it.node == *node);
    claims.retain(|claim| !claim.released || is_leaving(&claim.node));
}

fn grant(view: &View, name: &Named, volume: &VolumeRecord, status: &mut VolumeStatus) {
    let mode = volume.spec.access_mode;
    let holders: std::collections::HashSet<String> = status.claims.iter().map(|claim| claim.uid.clone()).collect();
    let asking = view.claimants(name).filter(|(it, _)| it.should_run() && it.status.acknowledged);
    for (allocation, writes) in asking.filter(|(it, _)| !holders.contains(&*it.handle.uid)) {
        let node = &allocation.spec.node_name;
        let node_id =
            view.nodes.get(node).and_then(|node| plugin_of(node, volume)).filter(|it| it.node).map(|it| &it.node_id);
        let home = Some(&*status.node_name).filter(|name| !name.is_empty()).or(volume.home());
        let attachment = status.attachment(node).map(|attachment| attachment.state);
        let may = home.is_none_or(|home| home == node)
            && !(writes && mode.is_read_only())
            && status.claims.iter().all(|claim| mode.allows((node, writes), (&claim.node, !claim.read_only)))
            && attachment != Some(AttachmentState::Detaching)
            && (volume.spec.kind == VolumeType::Host || node_id.is_some());
        if !may {
            continue;
        }
        if volume.spec.kind == VolumeType::Host {
            status.node_name.clone_from(node);
            status.folder.get_or_insert_default();
        }
        if let Some(node_id) = node_id.filter(|_| status.attaches && attachment.is_none()) {
            status.attachments.push(Attachment {
                node: node.clone(),
                node_id: node_id.clone(),
                ..Attachment::default()
            });
        }
        let (uid, allocation) = (allocation.handle.uid.to_string(), allocation.handle.name.clone());
        status.claims.push(VolumeClaim { allocation, uid, node: node.clone(), read_only: !writes, released: false });
    }
}

/// What keeps a volume that is being deleted.
fn waiting_for(view: &View, volume: &VolumeRecord, status: &VolumeStatus) -> Option<String> {
    let VolumeStatus { claims, controller_node, node_name, .. } = Some(status).filter(|_| volume.handle.deleting)?;
    match volume.spec.kind {
        _ if let Some(claim) = claims.first() => Some(format!("waiting for {} to release it", claim.allocation)),
        _ if status.phase == VolumePhase::Deleted || !volume.is_doomed => None,
        VolumeType::Host => {
            view.nodes.get(node_name).map(|_| format!("waiting for node {node_name} to delete its data"))
        }
        // Nothing has been created, unless that is under way.
        VolumeType::Csi
            if status.phase == VolumePhase::Pending && (controller_node.is_empty() || !status.failure.is_empty()) =>
        {
            None
        }
        VolumeType::Csi if controller_node.is_empty() => Some(no_controller(volume)),
        VolumeType::Csi => Some("waiting for its plugin to delete its data".into()),
    }
}
