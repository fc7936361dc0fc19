//! Intel MPI, which loads the libfabric that its environment names.

use std::path::Path;

use super::{Build, Setting, Stray};

pub fn describe(tool: &Path, setting: Setting) -> Build {
    let libfabric = setting.var("I_MPI_OFI_LIBRARY");
    let lack = libfabric.is_none().then(|| {
        let fix =
            "install the system's libfabric, or name another than Intel's in I_MPI_OFI_LIBRARY";
        ("has only its own libfabric".into(), fix)
    });
    let strays = setting.pins("I_MPI_").filter_map(|(variable, pinned)| {
        let value = setting.var(variable);
        let holds = value.as_deref().is_none_or(|value| value == pinned || value == "ofi");
        (!holds).then_some(Stray { variable, pinned, value })
    });
    let prefix = tool.ancestors().nth(2).unwrap_or(tool);
    let libraries = ["lib", "lib/release"].map(|folder| prefix.join(folder).join("libmpi.so.12"));
    Build {
        name: "Intel MPI".into(),
        lack,
        caller: tool.into(),
        libfabric: libfabric.map(Into::into),
        library: libraries.into_iter().find(|library| library.exists()),
        strays: strays.collect(),
    }
}
