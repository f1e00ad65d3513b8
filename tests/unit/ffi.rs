//! The layer over XLA's C API: the handshake, the stages, buffers, futures and panics.

use moeway::ffi::sys::*;
use moeway::ffi::{Call, Memory};
use moeway::{Error, Result, ensure, target};

use crate::fake_xla::{Array, Outcome, Site};

macro_rules! site {
    ($execute:expr) => {
        Site::new(target!("test", Memory::Host, "the test", $execute))
    };
}

fn run(site: &Site) -> Outcome {
    site.execute(&[7, 8], &[], &[]).wait()
}

fn failure(code: XLA_FFI_Error_Code, message: &str) -> Outcome {
    Err((code, format!("the test: {message}")))
}

#[test]
fn a_handler_declares_version_0_3_and_no_traits_to_any_runtime() {
    let mut site = site!(|_| panic!("a query must not execute"));
    for minor_version in [1, 3, 9] {
        site.api.api_version.minor_version = minor_version;
        let XLA_FFI_Metadata {
            api_version: version,
            traits,
            ..
        } = site.metadata();
        assert_eq!(
            (version.major_version, version.minor_version, traits),
            (0, 3, 0)
        );
    }
}

#[test]
fn only_a_runtime_with_the_same_structs_is_served() {
    let mut site = site!(|_| Ok(()));
    for (major, minor, served) in [(0, 3, true), (0, 5, true), (0, 2, false), (1, 3, false)] {
        (
            site.api.api_version.major_version,
            site.api.api_version.minor_version,
        ) = (major, minor);
        match run(&site) {
            Ok(()) => assert!(served),
            Err((_, message)) => {
                let cause = format!("version {major}.{minor}, but moeway needs 0.3");
                assert!(!served && message.contains(&cause), "{message}");
            }
        }
    }
    site.api.api_version.major_version = 0;
    site.api.struct_size -= 8;
    assert!(run(&site).is_err());
}

#[test]
fn an_unknown_stage_is_an_error() {
    let site = site!(|_| Ok(()));
    let code = XLA_FFI_Error_Code_FAILED_PRECONDITION;
    let unserved = site.stage(XLA_FFI_ExecutionStage_PREPARE);
    assert_eq!(unserved, failure(code, "XLA FFI: stage 1 is not served"));
}

#[test]
fn a_function_that_the_runtime_lacks_is_an_error() {
    let site = site!(|call| call.stream().map(drop));
    let code = XLA_FFI_Error_Code_FAILED_PRECONDITION;
    assert_eq!(
        run(&site),
        failure(code, "XLA FFI: XLA_FFI_Stream_Get is missing")
    );
}

#[test]
fn each_instantiation_is_a_site_of_its_own() {
    let report = || site!(|call| Err(Error::Invalid(call.site()?.to_string())));
    let (first, second) = (report(), report());
    assert_eq!(run(&first), run(&first));
    assert_ne!(run(&first), run(&second));
}

#[test]
fn a_panic_becomes_an_error() {
    let internal = |cause| {
        let message = format!("internal error, please report it: {cause}");
        failure(XLA_FFI_Error_Code_INTERNAL, &message)
    };
    assert_eq!(run(&site!(|_| panic!("a\0bug"))), internal("a bug"));
    assert_eq!(
        run(&site!(|_| std::panic::panic_any(7))),
        internal("a panic")
    );
    let after_deferring = site!(|call| {
        let _deferred = call.defer()?;
        panic!("a bug")
    });
    assert_eq!(run(&after_deferring), internal("the call was abandoned"));
}

#[test]
fn a_deferred_call_ends_with_its_own_outcome_and_not_the_handlers() {
    let succeeds = site!(|call| {
        call.defer()?.complete(Ok(()));
        Err(Error::Invalid("ignored".into()))
    });
    assert_eq!(run(&succeeds), Ok(()));
    let fails = site!(|call| {
        call.defer()?.complete(Err(Error::Invalid("late".into())));
        Ok(())
    });
    assert_eq!(
        run(&fails),
        failure(XLA_FFI_Error_Code_FAILED_PRECONDITION, "late")
    );
}

#[test]
fn an_attribute_is_found_by_name() {
    let site = site!(|call| {
        assert_eq!(call.int32s("config")?, [7, 8]);
        call.int32s("conf").map(drop)
    });
    assert!(
        run(&site)
            .unwrap_err()
            .1
            .ends_with("no int32 array attribute named conf")
    );
}

fn copy(mut call: Call<'_>) -> Result<()> {
    let (operands, mut results) = call.tensors()?;
    ensure!(
        operands[0].shape == results[0].shape,
        "{}",
        operands[0].shape
    );
    results[0].bytes.copy_from_slice(operands[0].bytes);
    Ok(())
}

#[test]
fn buffers_may_be_empty_or_packed() {
    let site = site!(copy);
    for values in [&[][..], &[0x21_u8, 0x03]] {
        let x = Array::of(XLA_FFI_DataType_U4, &[values.len()], values);
        let mut out = Array::garbage::<u8>(XLA_FFI_DataType_U4, &[values.len()]);
        let mut dims = [(values.len() as i64 * 2 - 1).max(0)];
        let mut buffers = [x.input(), out.output()];
        buffers.iter_mut().for_each(|b| b.dims = dims.as_mut_ptr());
        site.execute(&[], &buffers[..1], &buffers[1..])
            .wait()
            .unwrap();
        assert_eq!(out.values::<u8>(), values);
    }
}

#[test]
fn a_buffer_that_cannot_be_trusted_is_refused() {
    let x = Array::zeros::<f32>(XLA_FFI_DataType_F32, &[2, 2]);
    let mut out = Array::zeros::<f32>(XLA_FFI_DataType_F32, &[2, 2]);
    let (good, result) = (x.input(), out.output());
    let (mut negative, mut huge) = ([-1, 2], [i64::MAX, 2]);
    for (operand, cause) in [
        (
            XLA_FFI_Buffer {
                data: std::ptr::null_mut(),
                ..good
            },
            "has no memory",
        ),
        (
            XLA_FFI_Buffer {
                dims: huge.as_mut_ptr(),
                ..good
            },
            "has no memory",
        ),
        (
            XLA_FFI_Buffer {
                dims: negative.as_mut_ptr(),
                ..good
            },
            "negative dimension",
        ),
        (
            XLA_FFI_Buffer { dtype: 999, ..good },
            "data type 999 is not supported",
        ),
        (result, "result 0 shares memory"),
    ] {
        let (_, message) = site!(copy)
            .execute(&[], &[operand], &[result])
            .wait()
            .unwrap_err();
        assert!(message.contains(cause), "{message}");
    }
}
