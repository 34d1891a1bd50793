//! Why a connection's bytes go by TCP.

macro_rules! reasons {
    ($($variant:ident $name:literal $text:literal,)*) => {
        /// Why a connection is not accelerated. Channels store its number, so new ones go last.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum Reason {
            $(#[doc = $text] $variant,)*
        }

        impl Reason {
            /// Every reason, in the order of their numbers.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// A word for programs.
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }

            /// A phrase for people.
            pub fn text(self) -> &'static str {
                match self { $(Self::$variant => $text,)* }
            }
        }
    };
}

reasons! {
    Quiet "quiet" "too little traffic so far",
    PlainPeer "plain_peer" "the peer is not under cordage, or makes its own system calls",
    OtherUser "other_user" "the peer is another user's",
    Elsewhere "elsewhere" "the peer is on another host or in another network namespace",
    Stdio "stdio" "the descriptor went to stdio",
    Splice "splice" "the descriptor went to splice or asynchronous I/O",
    Uring "io_uring" "the process uses io_uring",
    Seccomp "seccomp" "the process installed a seccomp filter",
    Urgent "urgent" "the program uses urgent data",
    Option "option" "a socket option needs the kernel's queues",
    NestedEpoll "nested_epoll" "its epoll set is itself polled, or has another descriptor with the same data",
    Miscount "miscount" "the kernel's byte counts for it disagree",
    Resources "resources" "there was no memory or thread for a channel",
    Unread "unread" "bytes lay unread, so the reader is slow or does not call through libc",
    Policy "policy" "the daemon does not let the two ends share memory or reach each other",
    Broken "broken" "its connection over the fabric failed",
}

impl Reason {
    /// Its number, which is never zero.
    pub fn number(self) -> u32 {
        self as u32 + 1
    }

    /// The reason that has this number.
    pub fn from_number(number: u32) -> Option<Self> {
        Self::ALL.get(number.checked_sub(1)? as usize).copied()
    }
}
