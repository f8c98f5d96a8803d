//! What the two versions' messages have in common. Their types are alike but distinct.

/// Fills fields of a message from the lines of the same names in a table.
macro_rules! copy_fields {
    ($table:expr => $message:expr; $($field:ident)*) => {
        $($message.$field = $table.get(stringify!($field)).unwrap_or(0);)*
    };
}
pub(super) use copy_fields;

/// The `RdmaStat` that is in scope.
macro_rules! rdma_stat {
    ($rdma:expr) => {{
        let entries = |devices: Vec<berth_cgroups::stats::RdmaDevice>| {
            let entry = |device: berth_cgroups::stats::RdmaDevice| RdmaEntry {
                device: device.name,
                hca_handles: device.handles,
                hca_objects: device.objects,
                ..RdmaEntry::default()
            };
            devices.into_iter().map(entry).collect()
        };
        RdmaStat {
            current: entries($rdma.current),
            limit: entries($rdma.max),
            ..RdmaStat::default()
        }
    }};
}
pub(super) use rdma_stat;
