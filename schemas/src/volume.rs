//! Volumes: data that outlasts allocations, in a folder of one node or behind a CSI plugin.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::names::{self, DELETE_DATA_ANNOTATION, VOLUME_FINALIZER};
use crate::resource::{Rules, constructor, is_default, resource};
use crate::{FieldPath, Memory, ObjectMeta, Problem, Text, Time};

resource! {
    /// Storage that groups of its namespace claim. Deleting the object keeps the data; `drover volume delete` does not.
    Volume, "volumes", NamespaceResourceScope {
        /// What it is.
        pub spec: VolumeSpec,
        /// Whether it exists, and who has it.
        #[serde(default)]
        pub status: VolumeStatus,
    }
}
constructor!(Volume, VolumeSpec);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct VolumeSpec {
    /// `host`, the default, is a folder that an agent makes when it is first needed. `csi` is a plugin's.
    #[serde(rename = "type")]
    pub kind: VolumeType,
    /// Who may have it at once. Default `single-node-writer`: one writer, and any readers beside it.
    pub access_mode: AccessMode,
    /// `host`: its node. Default: that of the first allocation that claims it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node_name: Option<String>,
    /// `csi`: the plugin's id.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub plugin_id: Option<String>,
    /// `csi`: registers a volume that exists, by the storage system's id. Omitted, the plugin creates one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub external_id: Option<Text>,
    /// `csi`: the least size of a volume that is created.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub capacity_min: Option<Memory>,
    /// `csi`: its greatest size.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub capacity_max: Option<Memory>,
    /// `csi`: whether tasks see a folder, which is the default, or a device.
    #[serde(skip_serializing_if = "is_default")]
    pub attachment_mode: AttachmentMode,
    /// `csi`: how it is mounted. A change holds from the next mount.
    #[serde(skip_serializing_if = "is_default")]
    pub mount_options: MountOptions,
    /// `csi`: what the plugin is given to create or validate it.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub parameters: BTreeMap<String, Text>,
    /// `csi`: what the plugin is given with each call about a volume that is registered.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub context: BTreeMap<String, Text>,
    /// `csi`: a Secret of its namespace, whose data the plugin is given as credentials.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secret_name: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum VolumeType {
    #[default]
    Host,
    Csi,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum AccessMode {
    SingleNodeReaderOnly,
    #[default]
    SingleNodeWriter,
    SingleNodeSingleWriter,
    SingleNodeMultiWriter,
    MultiNodeReaderOnly,
    MultiNodeSingleWriter,
    MultiNodeMultiWriter,
}

/// One allocation's use of a volume: its node, and whether it writes.
pub type VolumeUse<'a> = (&'a str, bool);

impl AccessMode {
    pub fn is_single_node(self) -> bool {
        !matches!(self, Self::MultiNodeReaderOnly | Self::MultiNodeSingleWriter | Self::MultiNodeMultiWriter)
    }

    pub fn is_read_only(self) -> bool {
        matches!(self, Self::SingleNodeReaderOnly | Self::MultiNodeReaderOnly)
    }

    /// Whether two uses can go on at once.
    pub fn allows(self, (node, writes): VolumeUse<'_>, (other_node, other_writes): VolumeUse<'_>) -> bool {
        let has_many_writers = matches!(self, Self::SingleNodeMultiWriter | Self::MultiNodeMultiWriter);
        self != Self::SingleNodeSingleWriter
            && (node == other_node || !self.is_single_node())
            && (has_many_writers || !(writes && other_writes))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum AttachmentMode {
    #[default]
    FileSystem,
    BlockDevice,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct MountOptions {
    /// Such as `ext4`.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub fs_type: String,
    /// Such as `noatime` or `nfsvers=4.1`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub mount_flags: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct VolumeStatus {
    /// Only a `Ready` volume is claimed. `Deleted` says that its data is gone.
    pub phase: VolumePhase,
    /// What it waits for.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub message: String,
    /// Why the last attempt to create, attach, release or delete it has failed. It is tried again.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub failure: String,
    /// `host`: the node that has it, from its first claim.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub node_name: String,
    /// `host`: what is known of its folder, from its first claim.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub folder: Option<VolumeFolder>,
    /// `csi`: the node whose agent calls the controller plugin about it.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub controller_node: String,
    /// `csi`: the storage system's id.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub external_id: String,
    /// `csi`: its size, if the plugin has said.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub capacity: Option<Memory>,
    /// `csi`: what the plugin is given with each call.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub context: BTreeMap<String, String>,
    /// `csi`: a node's topology must include one of these, if there are any.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub topologies: Vec<BTreeMap<String, String>>,
    /// `csi`: the controller plugin attaches it to a node before that mounts it.
    #[serde(skip_serializing_if = "is_default")]
    pub attaches: bool,
    /// The allocations that may have it mounted. A claim outlasts a lost node.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub claims: Vec<VolumeClaim>,
    /// `csi`: the nodes to which it may be attached.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub attachments: Vec<Attachment>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum VolumePhase {
    #[default]
    Pending,
    Ready,
    Deleted,
}

/// The folder of a host volume. It is recorded here, since whatever takes the folder may take the agent's state too.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct VolumeFolder {
    /// The agent makes a folder that is `New` or `Abandoned`, and never one that has existed.
    pub state: FolderState,
    /// Tells the folder from an empty one in its place, such as the mount point of a disk that is not mounted.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub id: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum FolderState {
    #[default]
    New,
    Present,
    Missing,
    Abandoned,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct VolumeClaim {
    /// The allocation's name.
    pub allocation: String,
    /// The allocation's uid.
    pub uid: String,
    /// The allocation's node.
    pub node: String,
    /// It only reads.
    #[serde(skip_serializing_if = "is_default")]
    pub read_only: bool,
    /// Its agent has unmounted it, or an operator vouches that it is not in use. The controllers then remove it.
    #[serde(skip_serializing_if = "is_default")]
    pub released: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Attachment {
    /// The node's name.
    pub node: String,
    /// What the storage system calls that node.
    pub node_id: String,
    /// The controllers ask for `Attaching` and `Detaching`, and the controller plugin's agent answers.
    pub state: AttachmentState,
    /// What the controller plugin has to tell the node plugin.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub context: BTreeMap<String, String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum AttachmentState {
    #[default]
    Attaching,
    Attached,
    Detaching,
    Detached,
}

impl VolumeStatus {
    pub fn attachment(&self, node: &str) -> Option<&Attachment> {
        self.attachments.iter().find(|attachment| attachment.node == node)
    }

    pub fn folder_state(&self) -> Option<FolderState> {
        self.folder.as_ref().map(|folder| folder.state)
    }

    /// Whether the node has any part in it.
    pub fn involves(&self, node: &str) -> bool {
        self.node_name == node || self.controller_node == node || self.claims.iter().any(|claim| claim.node == node)
    }

    /// Whether a node's agent may make `new` of it. None may touch another's claim, or add one.
    pub fn may_become(&self, new: &Self, node: &str) -> bool {
        let mut allowed = Self { failure: new.failure.clone(), ..self.clone() };
        for (claim, reported) in allowed.claims.iter_mut().zip(&new.claims).filter(|(claim, _)| claim.node == node) {
            claim.released |= reported.released;
        }
        if self.node_name == node {
            (allowed.phase, allowed.folder) = (new.phase, new.folder.clone());
        }
        if self.controller_node == node {
            let Self { claims, controller_node, node_name, .. } = allowed;
            allowed = Self { claims, controller_node, node_name, ..new.clone() };
        }
        self.involves(node) && allowed == *new
    }
}

impl Volume {
    /// Whether it is being deleted, and its data with it.
    pub fn is_doomed(metadata: &ObjectMeta) -> bool {
        let asked = metadata.annotations.as_ref().and_then(|all| all.get(DELETE_DATA_ANNOTATION));
        metadata.deletion_timestamp.is_some() && asked.is_some() && asked == metadata.uid.as_ref()
    }
}

impl VolumeSpec {
    pub fn plugin(&self) -> &str {
        self.plugin_id.as_deref().unwrap_or_default()
    }

    fn check(&self, problems: &mut Vec<Problem>) {
        let mut refuse = |broken: bool, field: &str, cause: &str| {
            problems.extend(broken.then(|| FieldPath::of("spec").field(field).problem(cause)));
        };
        let is_host = self.kind == VolumeType::Host;
        for field in serde_json::json!(self).as_object().into_iter().flat_map(|fields| fields.keys()) {
            let is_foreign = !["type", "accessMode"].contains(&field.as_str()) && is_host != (field == "nodeName");
            refuse(is_foreign, field, if is_host { "only a csi volume has it" } else { "only a host volume has it" });
        }
        refuse(is_host && !self.access_mode.is_single_node(), "accessMode", "a host volume is on one node");
        refuse(!is_host && self.plugin_id.is_none(), "pluginId", "required field is missing");
        for (field, name) in
            [("nodeName", &self.node_name), ("pluginId", &self.plugin_id), ("secretName", &self.secret_name)]
        {
            name.iter().filter_map(|name| names::long_name(name).err()).for_each(|cause| refuse(true, field, &cause));
        }
        let is_registered = self.external_id.is_some();
        refuse(self.external_id.as_deref() == Some(""), "externalId", "cannot be empty");
        refuse(
            !is_host && !is_registered && !self.context.is_empty(),
            "context",
            "it needs externalId; see parameters",
        );
        for (field, size) in [("capacityMin", self.capacity_min), ("capacityMax", self.capacity_max)] {
            refuse(is_registered && size.is_some(), field, "only a volume that is created has it");
        }
        refuse(
            self.capacity_max.is_some() && self.capacity_max < self.capacity_min,
            "capacityMax",
            "is below capacityMin",
        );
        let is_block = self.attachment_mode == AttachmentMode::BlockDevice;
        refuse(is_block && !is_default(&self.mount_options), "mountOptions", "a block device is not mounted");
    }
}

impl Rules for Volume {
    fn admit(&mut self, stored: Option<&Self>, _: Time, problems: &mut Vec<Problem>) {
        self.spec.check(problems);
        if stored.is_none_or(|stored| stored.metadata.deletion_timestamp.is_none()) {
            let finalizers = self.metadata.finalizers.get_or_insert_default();
            if !finalizers.iter().any(|name| name == VOLUME_FINALIZER) {
                finalizers.push(VOLUME_FINALIZER.into());
            }
        }
        let Some(stored) = stored else { return };
        let [old, new] = [&stored.spec, &self.spec].map(|spec| serde_json::json!(spec));
        let fields = [&old, &new].into_iter().filter_map(|spec| spec.as_object()).flat_map(|spec| spec.keys());
        // Until the plugin has accepted it, a mistake in what it is given can be mended.
        let is_pending = stored.spec.kind == VolumeType::Csi && stored.status.phase == VolumePhase::Pending;
        let is_free = |field: &str| ["mountOptions", "secretName"].contains(&field) || (is_pending && field != "type");
        if let Some(field) = fields.into_iter().find(|field| old[field] != new[field] && !is_free(field)) {
            let cause = "cannot be changed; delete the object, which keeps the data, and create it again";
            problems.push(FieldPath::of("spec").field(field).problem(cause));
        }
    }
}
