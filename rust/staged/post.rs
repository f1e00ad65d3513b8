//! The first step of a call: make the parcel, and write the ticket.

use bytemuck::Zeroable;

use super::ticket::{TICKET_LEN, Text, Ticket};
use super::world::Device;
use super::{Outcome, Request, gate, hosts, parcel};
use crate::core::error::catch_panic;
use crate::core::tensor::{DType, Shape, Tensor};
use crate::cpu::kernels::Participant;
use crate::ffi::Deferred;
use crate::{Result, ensure};

pub(super) fn serve(
    device: &Device<'_>,
    request: &Request,
    site: u64,
    call: &mut Deferred,
) -> Result<Outcome> {
    let board = device.world.board();
    board.check()?;
    let (operands, mut results) = call.tensors()?;
    ensure!(
        matches!(&results[..], [out] if *out.shape == Shape::new(DType::I32, &[TICKET_LEN])),
        "the result is not a ticket"
    );
    let members = gate::members(device, request, site)?;

    let mut ticket = Ticket::zeroed();
    (ticket.seq, ticket.floor) = device.ledger.lock().post(request.launch.run_id());
    (ticket.device, ticket.site) = (device.idx as u64, site);
    (ticket.mesh_idx, ticket.run_id) = (request.mesh_idx as u64, request.launch.run_id());
    let shapes: Vec<_> = operands[1..].iter().map(|operand| operand.shape).collect();
    ticket.sign(request.verb, &request.config, &shapes);
    // A fault in the operands travels in the ticket, so that every device raises it.
    if let Err(error) = catch_panic(|| stage(device, request, &mut ticket, &operands[1..])) {
        ticket.text = Text::new(&error.on(request.place()).to_string());
    }
    results[0]
        .bytes
        .copy_from_slice(bytemuck::bytes_of(&ticket));

    board.announce(device.idx, ticket.seq + 1, request.place());
    gate::wait(device, request, &members)?;
    Ok(Outcome::Done)
}

fn stage(
    device: &Device<'_>,
    request: &Request,
    ticket: &mut Ticket,
    operands: &[Tensor<'_>],
) -> Result<()> {
    let (world, board) = (device.world, device.world.board());
    let released = device
        .ledger
        .lock()
        .take_released(|parcel| board.num_releases(parcel));
    parcel::free(world, released)?;
    if world.may_span_hosts() {
        ticket.mailbox = hosts::mailbox::create(device, request, ticket.seq)?;
    }
    let participant = Participant::new(request.verb, request.config, request.place(), operands)?;
    ticket.parcel = parcel::pack(world, &participant)?;
    device
        .ledger
        .lock()
        .lend(ticket.seq, ticket.parcel, request.readers().len());
    Ok(())
}
