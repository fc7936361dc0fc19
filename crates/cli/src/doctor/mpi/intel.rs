//! Intel MPI, which loads the libfabric that its environment names.

use std::path::Path;

use super::installation::{Bypass, Installation};
use crate::doctor::context::Context;

pub fn describe(tool: &Path, context: Context) -> Installation {
    let libfabric = context.var("I_MPI_OFI_LIBRARY");
    let unsupported = libfabric.is_none().then(|| {
        let fix =
            "install the system's libfabric, or name another than Intel's in I_MPI_OFI_LIBRARY";
        ("has only its own libfabric".into(), fix)
    });
    let bypasses = Context::forced("I_MPI_").filter_map(|(variable, forced)| {
        let value = context.var(variable);
        let is_safe = value.as_deref().is_none_or(|value| value == forced || value == "ofi");
        (!is_safe).then_some(Bypass { variable, forced, value })
    });
    let prefix = tool.ancestors().nth(2).unwrap_or(tool);
    let libraries = ["lib", "lib/release"].map(|folder| prefix.join(folder).join("libmpi.so.12"));
    Installation {
        name: "Intel MPI".into(),
        unsupported,
        libfabric_user: tool.into(),
        libfabric: libfabric.map(Into::into),
        library: libraries.into_iter().find(|library| library.exists()),
        bypasses: bypasses.collect(),
    }
}
