//! Writes `rust/ffi/sys.rs` from the vendored XLA FFI header, and `rust/peers/ucx/sys.rs` from UCX's.

use std::error::Error;
use std::path::Path;

const HEADER: &str = "vendor/xla_ffi/xla/ffi/api/c_api.h";
/// The functions of XLA's table that the bindings leave without a signature.
const UNUSED: &str = "Error_GetMessage|Handler_Register|Type_Register|ExecutionContext_Get|\
                      DeviceMemory_Allocate|DeviceMemory_Free|ThreadPool_Schedule|ThreadPool_NumThreads";

/// Writes UCX's bindings if `MOEWAY_UCX_HEADER` names its header, and otherwise XLA's.
pub fn regenerate() -> Result<(), Box<dyn Error>> {
    match std::env::var("MOEWAY_UCX_HEADER") {
        Ok(header) => ucx(&header),
        Err(_) => xla(),
    }
}

fn xla() -> Result<(), Box<dyn Error>> {
    if !Path::new(HEADER).is_file() {
        return Err(format!("{HEADER} is missing: run `make vendor`").into());
    }
    let placeholder = |name| format!("type XLA_FFI_{name} = Option<unsafe extern \"C\" fn()>;");
    let placeholders = Vec::from_iter(UNUSED.split('|').map(placeholder));
    bindgen::builder()
        .header(HEADER)
        .allowlist_item("XLA_FFI_.*")
        // Later versions lay some of these out differently, and no handler needs any of them.
        .blocklist_type(format!(
            "XLA_FFI_({UNUSED})(_Args)?|XLA_FFI_(Handler_Bundle|Task)"
        ))
        .blocklist_var(format!("XLA_FFI_({UNUSED})_Args_STRUCT_SIZE"))
        .raw_line(placeholders.join("\n"))
        .blocklist_function(".*")
        .prepend_enum_name(false)
        .generate_comments(false)
        .derive_default(true)
        .layout_tests(false)
        .generate()?
        .write_to_file("rust/ffi/sys.rs")?;
    Ok(())
}

fn ucx(header: &str) -> Result<(), Box<dyn Error>> {
    bindgen::builder()
        .header(header)
        .allowlist_function("ucp_(get_version|config_(read|modify|release)|init_version|cleanup)")
        .allowlist_function("ucp_worker_(create|destroy|progress|arm|get_efd|set_am_recv_handler)")
        .allowlist_function("ucp_worker_(get|release)_address|ucp_ep_(create|close_nbx)")
        .allowlist_function("ucp_am_(send_nbx|recv_data_nbx|data_release)|ucp_request_free")
        .allowlist_function("ucs_status_string")
        .allowlist_type("ucp_(feature|(worker_|ep_)?params_field|op_attr_t|ep_close_flags_t)")
        .allowlist_type("ucp_(send_am_flags|am_(cb_flags|recv_attr_t|handler_param_field))")
        .allowlist_var("UCP_API_(MAJOR|MINOR)")
        .dynamic_library_name("Api")
        .dynamic_link_require_all(true)
        .prepend_enum_name(false)
        .generate_comments(false)
        .derive_default(true)
        .layout_tests(false)
        .generate()?
        .write_to_file("rust/peers/ucx/sys.rs")?;
    Ok(())
}
