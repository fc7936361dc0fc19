//! Both ends of the protocol, on a network that loses, reorders, repeats and changes messages.

mod faults;
mod fragments;
mod knocks;
