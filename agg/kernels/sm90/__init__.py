"""The Hopper back end, in Gluon: one persistent CTA per SM, whose warps each have a role."""
