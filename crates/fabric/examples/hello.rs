//! One queue pair writes into the memory of another. Two processes would do the same, after telling
//! each other their queue pair numbers and the region's address and key.

use cordage_fabric::{
    Access, CompletionQueueOptions, Device, Operation, Options, QueuePairOptions, SendRequest,
    Service, Status,
};

fn main() -> cordage_fabric::Result<()> {
    let device = Device::open(&Options::from_env()?)?;
    let domain = device.protection_domain()?;
    let completions = device.completion_queue(&CompletionQueueOptions::new(16))?;
    let options = QueuePairOptions::new(Service::Rc, &completions);
    let (writer, target) = (domain.queue_pair(&options)?, domain.queue_pair(&options)?);
    writer.connect(device.port().lid, target.number())?;
    target.connect(device.port().lid, writer.number())?;

    let source = domain.register(5, Access::empty())?;
    let sink = domain.register(5, Access::LOCAL_WRITE | Access::REMOTE_WRITE)?;
    source.write(0, b"hello");
    writer.post_send(&SendRequest::new(
        1,
        Operation::Write(sink.remote(0)),
        &[source.piece(0..5)],
    ))?;
    let completion = loop {
        if let Some(completion) = completions.poll()? {
            break completion;
        }
    };

    let mut text = [0; 5];
    sink.read(0, &mut text);
    assert_eq!((completion.status, &text), (Status::Success, b"hello"));
    println!("{}", text.escape_ascii());
    Ok(())
}
