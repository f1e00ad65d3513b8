//! Owning types over UCX's worker and endpoints, for active messages. All stay on one thread.

use std::ffi::{CString, c_void};
use std::os::fd::RawFd;
use std::rc::Rc;
use std::{ptr, slice};

use super::Interface;
use super::environment::with_environment;
use super::library::{Library, library, ucx};
use super::sys::{self, ucs_status_t};
use crate::Result;
use crate::core::error::catch_panic;

/// All of our messages have this id.
const MESSAGE_ID: u32 = 0;

/// What a message carries besides its header.
pub enum Arrival<'a> {
    /// Bytes that have arrived.
    Eager(&'a [u8]),
    /// Bytes that wait at the sender for [`Worker::accept`].
    Announced(Pending),
}

/// A large payload that has been announced but not sent. If it is never accepted, it is freed with
/// the worker.
pub struct Pending {
    descriptor: *mut c_void,
    /// Its bytes.
    pub len: usize,
}

type Receiver = Box<dyn Fn(&[u8], Arrival<'_>)>;

/// What happens when a request ends, and what must live until then.
struct Completion {
    library: &'static Library,
    call: &'static str,
    done: Box<dyn FnOnce(Result<()>)>,
}

/// A UCX context with its one worker, which listens on one interface.
pub struct Worker {
    library: &'static Library,
    context: sys::ucp_context_h,
    handle: sys::ucp_worker_h,
    /// What UCX's callbacks point to.
    receiver: Box<Receiver>,
    watchers: Vec<Rc<Watcher>>,
}

struct Watcher {
    library: &'static Library,
    on_failure: Box<dyn Fn(Result<()>)>,
}

/// A connection of a [`Worker`] to another. Unless it is closed, it goes with its worker.
pub struct Endpoint(sys::ucp_ep_h);

impl Worker {
    /// Starts to listen. [`Self::progress`] gives `receiver` each message's header and payload.
    pub fn new(
        interface: &Interface,
        receiver: impl Fn(&[u8], Arrival<'_>) + 'static,
    ) -> Result<Self> {
        let mut worker = Self {
            library: library()?,
            context: ptr::null_mut(),
            handle: ptr::null_mut(),
            receiver: Box::new(Box::new(receiver)),
            watchers: Vec::new(),
        };
        with_environment(|| worker.open(interface))?;
        let params = sys::ucp_am_handler_param_t {
            field_mask: u64::from(
                sys::UCP_AM_HANDLER_PARAM_FIELD_ID
                    | sys::UCP_AM_HANDLER_PARAM_FIELD_FLAGS
                    | sys::UCP_AM_HANDLER_PARAM_FIELD_CB
                    | sys::UCP_AM_HANDLER_PARAM_FIELD_ARG,
            ),
            id: MESSAGE_ID,
            flags: sys::UCP_AM_FLAG_WHOLE_MSG,
            cb: Some(on_message),
            arg: ptr::from_ref::<Receiver>(&worker.receiver)
                .cast_mut()
                .cast(),
        };
        let (library, handle) = (worker.library, worker.handle);
        // SAFETY: the worker is live, and is destroyed before the receiver is dropped.
        unsafe { ucx!(library, ucp_worker_set_am_recv_handler(handle, &params)) }?;
        Ok(worker)
    }

    fn open(&mut self, interface: &Interface) -> Result<()> {
        let (library, mut config) = (self.library, ptr::null_mut());
        let text = |text: &str| CString::new(text).unwrap_or_default();
        let settings = [
            (c"NET_DEVICES", text(&interface.name)),
            (c"TLS", text(interface.transports())),
        ];
        let context_params = sys::ucp_params_t {
            field_mask: sys::UCP_PARAM_FIELD_FEATURES.into(),
            features: (sys::UCP_FEATURE_AM | sys::UCP_FEATURE_WAKEUP).into(),
            ..Default::default()
        };
        let worker_params = sys::ucp_worker_params_t {
            field_mask: sys::UCP_WORKER_PARAM_FIELD_THREAD_MODE.into(),
            thread_mode: sys::UCS_THREAD_MODE_SINGLE,
            ..Default::default()
        };
        let (major, minor) = (sys::UCP_API_MAJOR, sys::UCP_API_MINOR);
        let (context, handle) = (&mut self.context, &mut self.handle);
        // SAFETY: every pointer is to a live value, the masks name the fields that are set, and
        // the config is released once, after its last use.
        unsafe {
            let none = ptr::null();
            ucx!(library, ucp_config_read(none, none, &mut config))?;
            let modified = settings.iter().try_for_each(|(name, value)| {
                let (name, value) = (name.as_ptr(), value.as_ptr());
                ucx!(library, ucp_config_modify(config, name, value))
            });
            let made = modified.and_then(|()| {
                let params = &context_params;
                ucx!(
                    library,
                    ucp_init_version(major, minor, params, config, context)
                )
            });
            library.api.ucp_config_release(config);
            made?;
            ucx!(library, ucp_worker_create(*context, &worker_params, handle))
        }
    }

    /// What another worker needs to connect to this one.
    pub fn address(&self) -> Result<Vec<u8>> {
        let (library, mut address, mut len) = (self.library, ptr::null_mut(), 0);
        // SAFETY: the worker is live, and the address is copied before it is released.
        unsafe {
            ucx!(
                library,
                ucp_worker_get_address(self.handle, &mut address, &mut len)
            )?;
            let bytes = slice::from_raw_parts(address.cast::<u8>(), len).to_vec();
            library.api.ucp_worker_release_address(self.handle, address);
            Ok(bytes)
        }
    }

    /// Connects to another worker, without waiting. `on_failure` hears when the connection breaks.
    ///
    /// # Safety
    ///
    /// `address` came from [`Self::address`]: UCX reads it with no regard for its length.
    pub unsafe fn connect(
        &mut self,
        address: &[u8],
        on_failure: impl Fn(Result<()>) + 'static,
    ) -> Result<Endpoint> {
        let (library, mut endpoint) = (self.library, ptr::null_mut());
        let watcher = Rc::new(Watcher {
            library,
            on_failure: Box::new(on_failure),
        });
        let params = sys::ucp_ep_params_t {
            field_mask: u64::from(
                sys::UCP_EP_PARAM_FIELD_REMOTE_ADDRESS
                    | sys::UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE
                    | sys::UCP_EP_PARAM_FIELD_ERR_HANDLER,
            ),
            address: address.as_ptr().cast(),
            err_mode: sys::UCP_ERR_HANDLING_MODE_PEER,
            err_handler: sys::ucp_err_handler_t {
                cb: Some(on_broken),
                arg: Rc::as_ptr(&watcher).cast_mut().cast(),
            },
            ..Default::default()
        };
        self.watchers.push(watcher);
        // SAFETY: the worker is live and keeps the watcher; the address is the caller's promise.
        unsafe { ucx!(library, ucp_ep_create(self.handle, &params, &mut endpoint)) }?;
        Ok(Endpoint(endpoint))
    }

    /// Sends a message. With `announces`, UCX writes the payload where the receiver asks for it. Over
    /// TCP that still takes one copy, as UCX writes in place only if it does not watch for failures.
    ///
    /// # Safety
    ///
    /// `endpoint` is this worker's. `header` and `payload` stay readable until `done` is called,
    /// the endpoint's closing has ended, or the worker is dropped.
    pub unsafe fn send(
        &self,
        endpoint: &Endpoint,
        (header, payload): (*const [u8], *const [u8]),
        announces: bool,
        done: impl FnOnce(Result<()>) + 'static,
    ) {
        let flags = match announces {
            true => sys::UCP_AM_SEND_FLAG_RNDV,
            false => sys::UCP_AM_SEND_FLAG_EAGER,
        };
        self.request("ucp_am_send_nbx", done, |params| {
            params.op_attr_mask |= sys::UCP_OP_ATTR_FIELD_FLAGS;
            params.flags = flags;
            // SAFETY: the caller's promise.
            unsafe {
                self.library.api.ucp_am_send_nbx(
                    endpoint.0,
                    MESSAGE_ID,
                    header.cast(),
                    header.len(),
                    payload.cast(),
                    payload.len(),
                    params,
                )
            }
        });
    }

    /// Asks for an announced payload to be written at `to`.
    ///
    /// # Safety
    ///
    /// `pending` came to this worker, and `to` has room for it as long as the worker lives.
    pub unsafe fn accept(
        &self,
        pending: Pending,
        to: *mut u8,
        done: impl FnOnce(Result<()>) + 'static,
    ) {
        self.request("ucp_am_recv_data_nbx", done, |params| {
            params.cb.recv_am = Some(on_received);
            let (api, Pending { descriptor, len }) = (&self.library.api, pending);
            // SAFETY: the descriptor is used once, since `Pending` is consumed; the rest is the
            // caller's promise.
            unsafe { api.ucp_am_recv_data_nbx(self.handle, descriptor, to.cast(), len, params) }
        });
    }

    /// Breaks a connection of this worker at once, and cancels what it has not sent.
    pub fn close(&self, endpoint: Endpoint, done: impl FnOnce(Result<()>) + 'static) {
        self.request("ucp_ep_close_nbx", done, |params| {
            params.op_attr_mask |= sys::UCP_OP_ATTR_FIELD_FLAGS;
            params.flags = sys::UCP_EP_CLOSE_FLAG_FORCE;
            // SAFETY: the endpoint is live, and is consumed.
            unsafe { self.library.api.ucp_ep_close_nbx(endpoint.0, params) }
        });
    }

    /// Starts a request, and sees that `done` is called when it ends, now or later.
    fn request(
        &self,
        call: &'static str,
        done: impl FnOnce(Result<()>) + 'static,
        start: impl FnOnce(&mut sys::ucp_request_param_t) -> sys::ucs_status_ptr_t,
    ) {
        let (library, done) = (self.library, Box::new(done));
        let completion = Box::into_raw(Box::new(Completion {
            library,
            call,
            done,
        }));
        let mut params = sys::ucp_request_param_t {
            op_attr_mask: sys::UCP_OP_ATTR_FIELD_CALLBACK | sys::UCP_OP_ATTR_FIELD_USER_DATA,
            user_data: completion.cast(),
            ..Default::default()
        };
        params.cb.send = Some(on_completed);
        // The outcome is either a request, or a status in the form of a pointer.
        let outcome = start(&mut params) as isize;
        if (sys::UCS_ERR_LAST as isize..=0).contains(&outcome) {
            // SAFETY: UCX never calls back for a request that ended at once.
            unsafe { on_completed(ptr::null_mut(), outcome as _, completion.cast()) };
        }
    }

    /// Moves traffic on, and runs callbacks. Tells whether there was any.
    pub fn progress(&self) -> bool {
        // SAFETY: the worker is live, and only this thread has it.
        unsafe { self.library.api.ucp_worker_progress(self.handle) != 0 }
    }

    /// A descriptor that turns readable at the next event, or `None` if one is due already.
    pub fn arm(&self) -> Result<Option<RawFd>> {
        let (library, mut fd) = (self.library, -1);
        // SAFETY: the worker is live, and the second call writes one integer.
        unsafe {
            match library.api.ucp_worker_arm(self.handle) {
                sys::UCS_ERR_BUSY => return Ok(None),
                status => library.check("ucp_worker_arm", status)?,
            }
            ucx!(library, ucp_worker_get_efd(self.handle, &mut fd))?;
        }
        Ok(Some(fd))
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // SAFETY: each is live unless it is null, and is not used again.
        unsafe {
            if !self.handle.is_null() {
                self.library.api.ucp_worker_destroy(self.handle);
            }
            if !self.context.is_null() {
                self.library.api.ucp_cleanup(self.context);
            }
        }
    }
}

/// Runs a callback, and keeps a panic in it from unwinding into C.
fn shielded(callback: impl FnOnce()) {
    let _ = catch_panic(|| {
        callback();
        Ok(())
    });
}

/// # Safety
///
/// `len` bytes at `start` are readable for `'a`.
unsafe fn view<'a>(start: *const c_void, len: usize) -> &'a [u8] {
    match len {
        0 => &[],
        // SAFETY: the caller's promise.
        _ => unsafe { slice::from_raw_parts(start.cast(), len) },
    }
}

unsafe extern "C" fn on_message(
    receiver: *mut c_void,
    header: *const c_void,
    header_len: usize,
    data: *mut c_void,
    len: usize,
    params: *const sys::ucp_am_recv_param_t,
) -> ucs_status_t {
    // SAFETY: `Worker::new` gave the receiver, and UCX lends the rest for this call.
    unsafe {
        let (receiver, header) = (&*receiver.cast::<Receiver>(), view(header, header_len));
        if (*params).recv_attr & u64::from(sys::UCP_AM_RECV_ATTR_FLAG_RNDV) == 0 {
            shielded(|| receiver(header, Arrival::Eager(view(data, len))));
            return sys::UCS_OK;
        }
        let descriptor = data;
        shielded(|| receiver(header, Arrival::Announced(Pending { descriptor, len })));
        sys::UCS_INPROGRESS
    }
}

unsafe extern "C" fn on_broken(watcher: *mut c_void, _: sys::ucp_ep_h, status: ucs_status_t) {
    // SAFETY: `Worker::connect` gave it, and keeps it.
    let watcher = unsafe { &*watcher.cast::<Watcher>() };
    shielded(|| (watcher.on_failure)(watcher.library.check("the connection", status)));
}

unsafe extern "C" fn on_completed(request: *mut c_void, status: ucs_status_t, data: *mut c_void) {
    // SAFETY: `Worker::request` gave it up, and a request ends once.
    let completion = unsafe { Box::from_raw(data.cast::<Completion>()) };
    let (library, call) = (completion.library, completion.call);
    if !request.is_null() {
        // SAFETY: the request has ended, and nothing else refers to it.
        unsafe { library.api.ucp_request_free(request) };
    }
    shielded(|| (completion.done)(library.check(call, status)));
}

unsafe extern "C" fn on_received(
    request: *mut c_void,
    status: ucs_status_t,
    _: usize,
    data: *mut c_void,
) {
    // SAFETY: it is the same callback but for the length.
    unsafe { on_completed(request, status, data) }
}
