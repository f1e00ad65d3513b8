//! The operations inside a compiled program, on the CPU.
//!
//! The operands are an XLA token, the [`Numbers`], the handles as one array, and the input. The
//! results are the same handles, the output, and an XLA token. The input and the output may be
//! empty. The tokens only order the calls.

use bytemuck::Pod;

use super::{Handle, Numbers, Operation, Pe, Request};
use crate::core::tensor::{Tensor, TensorMut};
use crate::ffi::{Call, Memory, Target};
use crate::{Error, Result, ensure, target};

/// The targets for the CPU platform.
pub fn targets() -> Vec<Target> {
    vec![target!("moeway_shmem", Memory::Host, "shmem", execute)]
}

fn execute(mut call: Call<'_>) -> Result<()> {
    let operation = Operation::unpack(call.int32s("request")?)?;
    let request = read(operation, &call.tensors()?.0)?;
    let pe = Pe::owner_of(&request.handles[0]).map_err(|error| error.during(operation.name()))?;
    if request.is_immediate(&pe) {
        return serve(&pe, &request, call.tensors()?);
    }
    call.run_later(move |call| serve(&pe, &request, call.tensors()?))
}

fn read(operation: Operation, operands: &[Tensor<'_>]) -> Result<Request> {
    let [_, numbers, handles, _] = operands else {
        return Err(Error::Invalid("the call takes four operands".into()));
    };
    Ok(Request {
        operation,
        numbers: records::<Numbers>(numbers)?[0],
        handles: records::<Handle>(handles)?,
    })
}

/// The contents of an operand, which holds one record or more, and is aligned only for uint32.
fn records<T: Pod>(operand: &Tensor<'_>) -> Result<Vec<T>> {
    let bytes = operand.bytes;
    ensure!(
        !bytes.is_empty() && bytes.len().is_multiple_of(size_of::<T>()),
        "an operand has the wrong shape, {}",
        operand.shape
    );
    let records = bytes.chunks_exact(size_of::<T>());
    Ok(records.map(bytemuck::pod_read_unaligned).collect())
}

fn serve(
    pe: &Pe,
    request: &Request,
    (operands, mut results): (Vec<Tensor<'_>>, Vec<TensorMut<'_>>),
) -> Result<()> {
    match (&operands[..], &mut results[..]) {
        ([taken, _, handles, input], [next, output, given])
            if (next.shape, given.shape) == (handles.shape, taken.shape) =>
        {
            given.bytes.copy_from_slice(taken.bytes);
            next.bytes.copy_from_slice(handles.bytes);
            request.run(pe, input.bytes, output.bytes)
        }
        _ => Err(Error::Invalid(
            "the results must be the handles, the output and a token".into(),
        )),
    }
}
