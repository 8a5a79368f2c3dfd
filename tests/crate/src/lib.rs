//! SGLang's bundled tree core, which BUNDLED_TREE_CORE names, with one fault: a lock is never released.

use pyo3::prelude::*;
use pyo3::types::{PyCFunction, PyDict, PyTuple};

#[pyclass]
struct Leaky {
    core: Py<PyAny>,
}

#[pymethods]
impl Leaky {
    fn __getattr__(&self, py: Python<'_>, name: &str) -> PyResult<Py<PyAny>> {
        self.core.getattr(py, name)
    }

    #[pyo3(signature = (*_arguments, **_options))]
    fn dec_lock_ref(&self, _arguments: &Bound<'_, PyTuple>, _options: Option<&Bound<'_, PyDict>>) {}
}

#[pymodule]
fn mem_cache(module: &Bound<'_, PyModule>) -> PyResult<()> {
    let py = module.py();
    let path = std::env::var("BUNDLED_TREE_CORE").expect("BUNDLED_TREE_CORE is not set");
    let util = py.import("importlib.util")?;
    let spec = util.call_method1("spec_from_file_location", ("bundled.mem_cache", path))?;
    let bundled = util.call_method1("module_from_spec", (&spec,))?;
    spec.getattr("loader")?.call_method1("exec_module", (&bundled,))?;
    for name in bundled.dir()? {
        let name: String = name.extract()?;
        if !name.starts_with("__") {
            module.setattr(&name, bundled.getattr(&name)?)?;
        }
    }
    let real = bundled.getattr("RustUnifiedTreeCoreBinding")?.unbind();
    let wrapping = PyCFunction::new_closure(py, None, None, move |arguments, options| -> PyResult<Leaky> {
        Ok(Leaky { core: real.call(arguments.py(), arguments, options)? })
    })?;
    module.setattr("RustUnifiedTreeCoreBinding", wrapping)
}
