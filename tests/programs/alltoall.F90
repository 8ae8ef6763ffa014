! 100 calls of MPI_Alltoall with 5 integers a rank, then one in place, through the binding that a macro chooses.
subroutine transpose_blocks()
#if defined(USE_MPI_F08)
  use mpi_f08
#elif defined(USE_MPI)
  use mpi
#endif
  use, intrinsic :: iso_c_binding, only: c_char, c_int, c_null_char
  implicit none
#if defined(MPIF_H)
  include 'mpif.h'
#endif
  interface
    subroutine gate(name, rank) bind(c)
      import :: c_char, c_int
      character(kind=c_char) :: name(*)
      integer(c_int), value :: rank
    end subroutine
  end interface
  integer :: rank, error, round, outgoing(10), incoming(10)

  call MPI_Init(error)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
  outgoing = rank
  call gate('start' // c_null_char, rank)
  do round = 1, 100
    call MPI_Alltoall(outgoing, 5, MPI_INTEGER, incoming, 5, MPI_INTEGER, MPI_COMM_WORLD, error) ! @alltoall
  end do
  call MPI_Allgather(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, incoming, 3, MPI_INTEGER, MPI_COMM_WORLD, error)
  call MPI_Finalize(error)
end subroutine

program alltoall
  call transpose_blocks()
end program
